"""Step-wise problems, from a file or an environment's generator. Each is replayed by the rules before it counts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from random import Random

from flowbal.errors import InputError
from flowbal.records import Problem
from flowbal.tasks.steps import Environment, find_environment
from flowbal.tasks.steps.files import Entry, blaming

GENERATED = {"train": 200}
OTHERWISE_GENERATED = 100
TRIES_FOR_EACH = 20
INSTRUCTION = "Write the steps in order, one on each line."


def generated(
    kind: type[Environment], subset: str | None, split: str, tries: int
) -> Iterator[tuple[Entry, Environment]]:
    """Those with a solution of at least one step."""
    random = Random(f"{subset} {split}")
    for number in range(tries):
        try:
            environment = kind(**(spec := kind.generate(random, subset, split)))
        except ValueError as error:
            raise InputError(str(error)) from None
        if environment.solution():
            yield Entry(f"{split}-{number}", spec, split), environment


def generate_entries(name: str, subset: str | None) -> list[Entry]:
    """The same in every run. No problem is in two splits."""
    kind, entries = find_environment(name), dict[str, Entry]()
    for split in kind.splits:
        count = GENERATED.get(split, OTHERWISE_GENERATED)
        found = generated(kind, subset, split, count * TRIES_FOR_EACH)
        entries.update(islice(((text, e) for e, own in found if (text := question(own)) not in entries), count))
    return list(entries.values())


def choose_split(entries: list[Entry], split: str | None, defaults: Sequence[str]) -> list[Entry]:
    """A file that lacks the default splits is taken whole."""
    present = list(dict.fromkeys(entry.split for entry in entries if entry.split))
    if split not in (None, "all", *present):
        raise InputError(f"no split '{split}'; set split to one of: {', '.join([*present, 'all'])}")
    chosen = split or next((name for name in defaults if name in present), "all")
    return [entry for entry in entries if chosen in ("all", entry.split)]


def make_problems(name: str, entries: list[Entry], instruction: str | None) -> tuple[list[Problem], Counter[str]]:
    """The problems, and the number left out for each reason."""
    problems, unusable, uses = [], Counter[str](), Counter(entry.id for entry in entries)
    for number, entry in enumerate(entries, 1):
        with blaming(entry.id):
            environment = find_environment(name)(**entry.spec)
            if not (plan := entry.proof or environment.solution()):
                unusable["no solution" if plan is None else "solved at the start"] += 1
                continue
            walk = environment.replay(plan)
            if not environment.is_success(walk) or len(walk.actions) != len(plan):
                raise ValueError("its proof does not follow from its rules")
            label = environment.label(walk.states[-1])
            if entry.answer and entry.answer.casefold() != str(label).casefold():
                raise ValueError(f"its answer is {entry.answer}, but its proof gives {label}")
        walks = map(environment.replay, entry.attempts or [])
        offline = [own.actions for own in walks if own.states[-1] is not None and not environment.options(own)]
        steps, extra = "\n".join(walk.actions), {"spec": entry.spec} | ({"offline": offline} if offline else {})
        asked = f"{environment.rules}\n{INSTRUCTION}" if instruction is None else instruction
        id = entry.id if uses[entry.id] == 1 else f"{entry.id}#{number}"
        problems.append(Problem(id, question(environment), label or steps, steps, asked, (), extra, name))
    return problems, unusable


def question(environment: Environment) -> str:
    return f"{environment.statement}\nState: {environment.describe(environment.start)}"
