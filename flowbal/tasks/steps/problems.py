"""Step-wise problems, from a file or an environment's generator. Each is replayed by the rules before it counts."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random

from flowbal.errors import InputError, blaming
from flowbal.records import Problem
from flowbal.tasks.steps import Environment, find_environment
from flowbal.tasks.steps.files import Entry, in_problem

log = logging.getLogger(__name__)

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
        with blaming(kind.__name__, Exception):  # it may be the user's own code
            environment = kind(**(spec := kind.generate(random, subset, split)))
            _ = json.dumps(spec), environment.rules, question(environment)
            solvable = environment.solution()
        if solvable:
            yield Entry(f"{split}-{number}", spec, split), environment


def generate_entries(name: str, subset: str | None) -> list[Entry]:
    """The same in every run. No problem is in two splits."""
    kind, entries = find_environment(name), dict[str, Entry]()
    for split in kind.splits:
        count = GENERATED.get(split, OTHERWISE_GENERATED)
        wanted = len(entries) + count
        for entry, environment in generated(kind, subset, split, count * TRIES_FOR_EACH):
            entries.setdefault(question(environment), entry)
            if len(entries) == wanted:
                break
        if len(entries) == wanted - count:
            raise InputError(f"after {len(entries)} distinct problems with a solution, it has none left for {split}")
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
        with in_problem(entry.id):
            environment = find_environment(name)(**entry.spec)
            if not (plan := entry.proof or environment.solution()):
                unusable["no solution" if plan is None else "solved at the start"] += 1
                continue
            walk = environment.replay(plan)
            if not environment.is_success(walk) or len(walk.actions) != len(plan):
                raise ValueError("its proof does not follow from its rules")
            label = environment.label(walk.state)
            if entry.answer and entry.answer.casefold() != str(label).casefold():
                raise ValueError(f"its answer is {entry.answer}, but its proof gives {label}")
        walks = map(environment.replay, entry.attempts or [])
        offline = [own.actions for own in walks if own.state is not None and not environment.options(own)]
        steps, extra = "\n".join(walk.actions), {"spec": entry.spec} | ({"offline": offline} if offline else {})
        asked = f"{environment.rules}\n{INSTRUCTION}" if instruction is None else instruction
        id = entry.id if uses[entry.id] == 1 else f"{entry.id}#{number}"
        problems.append(Problem(id, question(environment), label or steps, steps, asked, extra=extra, environment=name))
    if given := sum(len(entry.attempts or ()) for entry in entries):
        kept = sum(len(problem.extra.get("offline", ())) for problem in problems)
        log.info("kept %d of %d offline trajectories; the others are illegal or unfinished", kept, given)
    return problems, unusable


def question(environment: Environment) -> str:
    return f"{environment.statement}\nState: {environment.describe(environment.start)}"
