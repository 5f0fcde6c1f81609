"""A data set as a list of distinct problems, with an account of every row that was left out."""

import difflib
import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from flowbal.errors import InputError, blaming
from flowbal.recipe.data import Source
from flowbal.records import Problem
from flowbal.storage import user_path
from flowbal.tasks.benchmarks import BENCHMARKS, find_benchmark
from flowbal.tasks.cells import Row, printable
from flowbal.tasks.columns import Column, cell_at, find_columns
from flowbal.tasks.rows import UnusableRow, read_problem
from flowbal.tasks.steps import BUILT_IN
from flowbal.tasks.steps.files import STEP_COLUMNS, Entry, recognise
from flowbal.tasks.steps.problems import choose_split, generate_entries, make_problems
from flowbal.tasks.sums import sum_rows
from flowbal.tasks.tables import file_format, is_hub_id, read_table

Role = Literal["train", "eval"]
DEFAULT_INSTRUCTION = "Please reason step by step, and put your final answer within \\boxed{}."
DEFAULT_SPLITS = {"train": ("train",), "eval": ("test", "validation", "val", "dev", "eval")}
SAMPLE_ROWS = 1000  # the columns are found from these
RECOGNISED_ROWS = 20  # a step-wise file is known by any of these


@dataclass(frozen=True)
class ProblemSet:
    """Each of `rows` is a problem, a repeat, unusable, beyond the limit, of another split or in the overlap."""

    name: str  # safe as a file name and in a metric's key
    problems: list[Problem]
    rows: int
    repeats: int = 0
    unusable: dict[str, int] = field(default_factory=dict)  # rows by reason
    columns: dict[str, str] = field(default_factory=dict)  # the column that each field was read from
    beyond_limit: int = 0
    other_splits: int = 0  # of a step-wise file
    overlap: dict[str, int] = field(default_factory=dict)  # problems dropped, by the evaluation set that has them

    def summary(self) -> str:
        counts = {
            "repeats merged": self.repeats,
            **{f"unusable ({reason})": count for reason, count in self.unusable.items()},
            "beyond max_problems": self.beyond_limit,
            "in other splits (`split: all` takes them too)": self.other_splits,
            **{f"dropped as also in {name}": count for name, count in self.overlap.items()},
        }
        parts = [f"{self.name}: {len(self.problems):,} problems from {self.rows:,} rows"]
        parts += [f"{count:,} {what}" for what, count in counts.items() if count]
        columns = ", ".join(f"{field}={printable(column)}" for field, column in self.columns.items())
        environment = self.problems[0].environment if self.problems else ""
        return ", ".join(parts) + (f"; rules: {printable(environment)}" if environment else f"; columns: {columns}")


def check_source(source: Source | str | Path, key: str) -> None:
    """Fails at once, naming the recipe's `key`, if the source can only be a file and is not one."""
    where = _as_source(source).source
    with blaming(f"{key}: {printable(where)}"):
        _check_exists(where)


def is_named(where: str) -> bool:
    """Such a source is never a file, even if there is one of that name."""
    return bool(where.lower() == "sums" or _environment(where) or find_benchmark(where))


def load_problems(source: Source | str | Path, role: Role | None = None, *, need_answer: bool = True) -> ProblemSet:
    """Reads a file, a hub id, a named benchmark or a built-in task. `role` picks the default split.

    Without one, that is the training split; but a step-wise file, whose splits are only a convention, is read whole.
    """
    source = _as_source(source)
    with blaming(printable(source.source)):
        _check_exists(source.source)
        try:
            return _load(source, role, need_answer)
        except RecursionError:
            raise InputError("its values are nested too deeply") from None


def without_overlap(train: ProblemSet, evals: list[ProblemSet]) -> ProblemSet:
    """Drops, and counts, the training problems that an evaluation set also has."""
    owners = {_wording(problem): held_out.name for held_out in reversed(evals) for problem in held_out.problems}
    kept, overlap = [], Counter(train.overlap)
    for problem in train.problems:
        if owner := owners.get(_wording(problem)):
            overlap[owner] += 1
        else:
            kept.append(problem)
    if not kept:
        raise InputError(f"every problem of {train.name} is also in {', '.join(overlap)}, so none is left to train on")
    return replace(train, problems=kept, overlap=dict(overlap))


def _as_source(source: Source | str | Path) -> Source:
    if source == "":
        raise InputError("the name of the data set is empty")
    return source if isinstance(source, Source) else Source.model_validate(str(source))


def _check_exists(where: str) -> None:
    if is_named(where) or is_hub_id(where):
        return
    if re.fullmatch(r"[\w-]{1,64}", where) and not Path(where).exists():
        names = ["sums", *BUILT_IN, *BENCHMARKS]
        near = difflib.get_close_matches(where.lower(), names, n=1)
        hint = f"did you mean {near[0]}?" if near else f"use a file, a hub id (owner/name) or one of {', '.join(names)}"
        raise InputError(f"no such file or data set; {hint}")
    file_format(where)


def _environment(where: str) -> str | None:
    """If the source names one, whose problems are then generated."""
    return where.lower() if where.lower() in BUILT_IN else where if ".py:" in where else None


def _load(source: Source, role: Role | None, need_answer: bool) -> ProblemSet:
    if environment := _environment(source.source):
        return _load_steps(source, role, environment, generate_entries(environment, source.subset))
    named = source.columns.model_dump(exclude_none=True)
    rows, instruction = _open(source, role or "train", [*named.values(), *STEP_COLUMNS], stepwise=not named)
    sample = list(islice(rows, SAMPLE_ROWS))
    if sample and not named and (found := next(filter(None, map(recognise, sample[:RECOGNISED_ROWS])), None)):
        if source.subset and found[0] != "game24" and not is_hub_id(source.source):
            raise InputError("this file has no subsets")
        return _load_steps(source, role, found[0], list(found[1]([*sample, *rows], source)))
    columns = find_columns(sample, named, need_answer)
    if source.instruction is not None:
        instruction = source.instruction
    copies, unusable = _read(chain(sample, rows), columns, instruction, need_answer)
    total = sum(count for _, count in copies) + unusable.total()
    problems, conflicting = _merge(copies)
    unusable += {"conflicting answers": conflicting}
    kept = problems[: source.max_problems]
    loaded = ProblemSet(
        name=_name(source),
        problems=kept,
        rows=total,
        repeats=total - unusable.total() - len(problems),
        unusable=dict(unusable),
        columns={field: ".".join(column) for field, column in columns.items()},
        beyond_limit=len(problems) - len(kept),
    )
    if not kept:
        raise InputError(f"no usable rows ({loaded.summary()})")
    return loaded


def _load_steps(source: Source, role: Role | None, environment: str, entries: list[Entry]) -> ProblemSet:
    chosen = choose_split(entries, source.split, {"train": ["train"], "eval": ["test", "ood"]}.get(role or "", []))
    problems, unusable = make_problems(environment, chosen[: source.max_problems], source.instruction)
    left = len(chosen) - len(problems) - unusable.total()
    others = len(entries) - len(chosen)
    loaded = ProblemSet(
        _name(source), problems, len(entries), unusable=dict(unusable), beyond_limit=left, other_splits=others
    )
    if not problems:
        raise InputError(f"no usable rows ({loaded.summary()})")
    return loaded


def _open(source: Source, role: Role, names: list[str], stepwise: bool) -> tuple[Iterator[Row], str]:
    """The rows, and the instruction that suits them."""
    where, subset, splits = source.source, source.subset, DEFAULT_SPLITS[role]
    if where.lower() == "sums":
        if subset or source.split not in (None, "train", "test"):
            raise InputError("it has the splits train and test, and no subsets")
        return iter(sum_rows(held_out=(source.split or splits[0]) == "test")), ""
    if benchmark := find_benchmark(where):
        where, subset = benchmark.hub_id, subset or benchmark.subset
        splits = (benchmark.split,) if role == "eval" else splits
    options: dict[str, Any] = {"default_splits": splits, "names": names, "has_parts": recognise if stepwise else None}
    return read_table(where, split=source.split, subset=subset, **options), DEFAULT_INSTRUCTION


def _read(
    rows: Iterable[Row], columns: dict[str, Column], instruction: str, need_answer: bool
) -> tuple[list[tuple[Problem, int]], Counter[str]]:
    """Each problem with its number of exact copies, and the unusable rows. A copy costs only a look-up."""
    content = [column for field, column in columns.items() if field != "id"]
    problems: dict[bytes, Problem] = {}
    copies: Counter[bytes] = Counter()
    unusable: Counter[str] = Counter()
    for row in rows:
        key = _digest([cell_at(row, column) for column in content] if need_answer else row)
        try:
            if key not in problems:
                problems[key] = read_problem(row, columns, instruction, need_answer)
            copies[key] += 1
        except UnusableRow as reason:
            unusable[str(reason)] += 1
    return [(problem, copies[key]) for key, problem in problems.items()], unusable


def _merge(copies: list[tuple[Problem, int]]) -> tuple[list[Problem], int]:
    """One problem for each prompt, with a unique id, and the number of rows whose answers disagree."""
    by_prompt: dict[bytes, list[tuple[Problem, int]]] = {}
    for problem, count in copies:
        # Without a gold answer, the other columns are what a reward function judges by.
        judged_by = None if problem.answer else json.dumps(problem.extra)
        identity = [_as_seen(problem.problem), problem.messages, judged_by]
        by_prompt.setdefault(_digest(identity), []).append((problem, count))
    merged, conflicting = {}, 0
    for key, versions in by_prompt.items():
        if len({re.sub(r"^0+(?=\d)|\s", "", problem.answer) for problem, _ in versions}) > 1:
            conflicting += sum(count for _, count in versions)
        else:
            merged[key] = max((problem for problem, _ in versions), key=lambda problem: bool(problem.solution))
    uses = Counter(problem.id for problem in merged.values())
    return [
        problem if problem.id and uses[problem.id] == 1 else replace(problem, id=key.hex()[:16])
        for key, problem in merged.items()
    ], conflicting


def _digest(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()


def _as_seen(text: str) -> str:
    """One spelling for texts that look the same."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def _wording(problem: Problem) -> str:
    """Copies of a problem in different data sets differ in spacing, letter case and LaTeX delimiters."""
    turns = [turn["content"] for turn in problem.messages if turn["role"] != "system"]
    text = "".join(_as_seen("".join([*turns, problem.problem])).casefold().split())
    return re.sub(r"[${}]|\\[][()]", "", text).rstrip(".")


def _name(source: Source) -> str:
    name = source.name or source.source
    if name.lower() == "sums" or find_benchmark(name):
        return name.lower()
    if not source.name:
        path = user_path(name).absolute()
        stem = path.name if is_hub_id(name) else Path(path.name.rpartition(".py:")[2].removesuffix(".gz")).stem
        generic = stem.lower() in chain(*DEFAULT_SPLITS.values())
        name = "-".join(filter(None, [path.parent.name if generic else None, stem, source.subset, source.split]))
    return re.sub(r"[^\w.-]+", "_", name)[:60].strip("._-") or "data"
