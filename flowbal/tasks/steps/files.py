"""The step-wise tasks' public files: which one a table is, and each problem's spec and place in the paper's split."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from flowbal.errors import blaming
from flowbal.recipe.data import Source
from flowbal.storage import user_path
from flowbal.tasks.cells import Row, cell_text, name_key, printable, unpacked
from flowbal.tasks.steps.blocksworld import HAND, NAMES, TABLE, BlocksWorld
from flowbal.tasks.tables import read_table

STEP_COLUMNS = ("puzzles", "pddl", "generate_data")  # that mark a CSV's header, beside the usual ones
TRAINING_PLANS = 15
GAME24_SPLITS = {str(rank): "train" if rank <= 910 else "test" for rank in (*range(1, 11), *range(901, 1011))}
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


def in_problem(name: str) -> AbstractContextManager[None]:
    return blaming(f"problem {printable(name)}", ValueError, OSError)


def recognise(row: Row) -> tuple[str, Reader] | None:
    """The environment whose file has such a row, and the file's reader."""
    names = set(map(name_key, row))
    ordinary = names & {"problem", "question", "prompt", "answer", "solution"}
    if ("pddl" in names or _text(row, "path").lower().endswith(".pddl")) and not ordinary:
        return "blocksworld", _blocksworld
    if ("puzzles" in names or {"input", "generatedata"} <= names) and not ordinary:
        return "game24", _game24
    asks_truth = _text(row, "query").lower().startswith("true or") or _text(row, "answer").lower() in ("true", "false")
    if "testexample" in names or ({"query", "chainofthought"} <= names and asks_truth):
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
        path = _text(row, "path")
        plan = list(filter(str.strip, re.sub(";.*", "", _text(row, "plan")).split("\n")))
        with in_problem(path or str(number)):
            spec = _read_pddl(
                _text(row, "pddl") if _cell(row, "pddl") is not None else _find_pddl(path, file, gathered)
            )
            if (length := _text(row, "length").removesuffix(".0")) and length != str(len(plan)):
                raise ValueError(f"its length is given as {length}, but its plan has {len(plan)} steps")
            spec["plan"] = shortest = BlocksWorld(**spec, plan=plan or None).solution()
            with suppress(ValueError):  # too large to search, so the plan is taken on trust
                shortest = BlocksWorld(spec["supports"], spec["goal"]).solution() if plan else shortest
        spec["plan"] = list(min(spec["plan"], shortest, key=len))
        name = "/".join(Path(path).with_suffix("").parts[-2:]) if Path(path).name else str(number)
        yield Entry(name, spec, None if not plan else "train" if number <= TRAINING_PLANS else "test")


def _find_pddl(path: str, listing: Path, gathered: dict[str, str]) -> str:
    for folder in (*listing.resolve().parents, Path.cwd()):
        if path.lower().endswith(".pddl") and (folder / path).is_file():
            return _text(next(read_table(str(folder / path))), "pddl")
    if path not in gathered:
        raise ValueError("there is no such PDDL file beside or above the list, or in an instances.jsonl beside it")
    return gathered[path]


def _read_pddl(text: str) -> dict[str, Any]:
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
    ranks = [_text(row, "rank").removesuffix(".0") for row in rows]
    splits = GAME24_SPLITS if "911" in ranks else {}  # a list of the user's own may have ranks too
    for number, (row, rank) in enumerate(zip(rows, ranks, strict=True), 1):
        puzzle = _text(row, "puzzles") or _text(row, "input")
        with in_problem(rank or str(number)):
            if not re.fullmatch(r"\d{1,6}([\s,]+\d{1,6})*", puzzle):
                raise ValueError(f"{puzzle!r:.80} is not a list of whole numbers")
        numbers = sorted(map(int, re.findall(r"\d+", puzzle)))
        if _text(row, "puzzles"):
            yield Entry(rank or str(number), {"numbers": numbers, "subset": source.subset}, splits.get(rank))
        else:
            attempts[tuple(numbers)].append(_text(row, "generate_data").split("\n"))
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
