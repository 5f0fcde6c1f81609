"""The step-wise tasks' public files: which one a table is, and each problem's spec and place in the paper's split."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from flowbal.errors import InputError
from flowbal.recipe.data import Source
from flowbal.storage import user_path
from flowbal.tasks.cells import Row, cell_text, name_key, printable, unpacked
from flowbal.tasks.steps.blocksworld import HAND, NAMES, TABLE
from flowbal.tasks.tables import read_table

STEP_COLUMNS = ("puzzles", "pddl", "generate_data")  # that mark a CSV's header, beside the usual ones
TRAINING_PLANS = 15
PRONTOQA_SPLITS = {False: ["train"] * 50 + ["test"] * 120, True: ["ood"] * 120}  # by "is it about numbers?"
FACT = re.compile(r"\(\s*([\w-]+)((?:\s+[\w-]+)*)\s*\)")


class Entry(NamedTuple):
    id: str
    spec: dict[str, Any]
    split: str | None = None
    proof: list[str] | None = None  # as the file has them, to be checked against the rules
    answer: str | None = None
    attempts: list[list[str]] | None = None  # offline trajectories


Reader = Callable[[list[Row], Source], Iterator[Entry]]


@contextmanager
def blaming(problem: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise InputError(f"problem {printable(problem)}: {printable(str(error))}") from None


def recognise(row: Row) -> tuple[str, Reader] | None:
    """The environment whose file begins with this row, and the file's reader."""
    names = set(map(name_key, row))
    if "pddl" in names or cell_text(_cell(row, "path")).lower().endswith(".pddl"):
        return "blocksworld", _blocksworld
    if ("puzzles" in names and "answer" not in names) or {"input", "generatedata"} <= names:
        return "game24", _game24
    if "testexample" in names or {"question", "query", "chainofthought"} <= names:
        return "prontoqa", _prontoqa
    return None


def _cell(row: Row, name: str) -> Any:
    return next((cell for own, cell in row.items() if name_key(own) == name_key(name)), None)


def _text(row: Row, name: str) -> str:
    return cell_text(_cell(row, name)).strip()


def _blocksworld(rows: list[Row], source: Source) -> Iterator[Entry]:
    file = user_path(source.source)
    gathered: dict[str, str] = {}
    if (beside := file.parent / "instances.jsonl").is_file() and not _text(rows[0], "pddl"):
        gathered = {_text(row, "path"): _text(row, "pddl") for row in read_table(str(beside))}
    for number, row in enumerate(rows, 1):
        path, plan = _text(row, "path"), list(filter(str.strip, _text(row, "plan").split("\n")))
        with blaming(path or str(number)):
            spec = _read_pddl(_text(row, "pddl") or _find_pddl(path, file) or gathered.get(path))
            if (length := _text(row, "length")) and length != str(len(plan)):
                raise ValueError(f"its length is given as {length}, but its plan has {len(plan)} steps")
        split = "train" if number <= TRAINING_PLANS else "test"
        name = "/".join(Path(path).with_suffix("").parts[-2:]) if Path(path).name else str(number)
        yield Entry(name, spec | {"plan": plan}, split) if plan else Entry(name, spec)


def _find_pddl(path: str, listing: Path) -> str | None:
    for folder in (*listing.resolve().parents, Path.cwd()):
        if path.lower().endswith(".pddl") and (folder / path).is_file():
            return _text(next(read_table(str(folder / path))), "pddl")
    return None


def _read_pddl(text: str | None) -> dict[str, Any]:
    if not text:
        raise ValueError("there is no such PDDL file beside or above the list, or in an instances.jsonl beside it")
    text = re.sub(r";.*", "", text).casefold()
    if re.search(r"\(\s*define\s*\(\s*domain", text):
        raise ValueError("this is a domain; BlocksWorld's rules are built in, so name a file or a list of problems")
    if not (parts := re.search(r":init(.*):goal(.*)", text, re.S)) or text.count("(") != text.count(")"):
        raise ValueError("it needs an :init, then a :goal, and balanced brackets")
    if re.search(r"\(\s*(not|or|forall|exists)\b", text):
        raise ValueError("it may hold only plain facts")
    supports, clear = _places(parts[1], ("on", "ontable", "holding", "clear", "handempty"))
    if wrong := sorted(clear & set(supports.values()) | clear - supports.keys()):
        raise ValueError(f"{wrong[0]} is said to be clear, but is covered or nowhere")
    order = {colour: letter for letter, colour in NAMES.items()}
    blocks = sorted(supports, key=lambda block: order.get(block, block))
    return {"supports": {block: supports[block] for block in blocks}, "goal": _places(parts[2], ("on", "ontable"))[0]}


def _places(text: str, allowed: tuple[str, ...]) -> tuple[dict[str, str], set[str]]:
    """What each block rests on, and the blocks called clear."""
    supports, clear = dict[str, str](), set()
    for written, arguments in FACT.findall(text):
        fact, blocks = re.sub("[-_]", "", written).replace("arm", "hand"), [NAMES.get(a, a) for a in arguments.split()]
        if fact not in allowed or len(blocks) != {"on": 2, "handempty": 0}.get(fact, 1):
            raise ValueError(f"({written}{arguments}) is not one of the facts {', '.join(allowed)}")
        if fact == "clear":
            clear.add(blocks[0])
        elif blocks:
            place = {"ontable": TABLE, "holding": HAND}.get(fact, blocks[-1])
            if supports.setdefault(blocks[0], place) != place:
                raise ValueError(f"{blocks[0]} is in two places")
    return supports, clear


def _game24(rows: list[Row], source: Source) -> Iterator[Entry]:
    attempts = defaultdict(list)
    for number, row in enumerate(rows, 1):
        rank, puzzle = _text(row, "rank"), _text(row, "puzzles") or _text(row, "input")
        with blaming(rank or str(number)):
            if not re.fullmatch(r"\d{1,6}([\s,]+\d{1,6})*", puzzle):
                raise ValueError(f"{puzzle!r:.80} is not a list of whole numbers")
        numbers = sorted(map(int, re.findall(r"\d+", puzzle)))
        if steps := _text(row, "generate_data"):
            attempts[tuple(numbers)].append(steps.split("\n"))
            continue
        place = int(rank) if rank.isdecimal() else 0
        split = "train" if 1 <= place <= 10 or 901 <= place <= 910 else "test" if 911 <= place <= 1010 else None
        yield Entry(rank or str(number), {"numbers": numbers, "subset": source.subset}, split)
    for key, lines in attempts.items():
        yield Entry(" ".join(map(str, key)), {"numbers": list(key), "subset": source.subset}, attempts=lines)


def _prontoqa(rows: list[Row], _: Source) -> Iterator[Entry]:
    seen = Counter[bool]()
    for number, outer in enumerate(rows, 1):
        row = inner if isinstance(inner := unpacked(_cell(outer, "test_example")), dict) else outer
        spec = {"question": _text(row, "question"), "query": _text(row, "query")}
        splits = PRONTOQA_SPLITS[about_numbers := "number" in spec["question"]]
        split = splits[seen[about_numbers]] if seen[about_numbers] < len(splits) else None
        seen[about_numbers] += 1
        chain = unpacked(_cell(row, "chain_of_thought"))
        proof = list(map(cell_text, chain)) if isinstance(chain, list) else re.split(r"(?<=\.)\s", cell_text(chain))
        yield Entry(_text(outer, "id") or str(number), spec, split, proof[1::2] or None, _text(row, "answer"))
