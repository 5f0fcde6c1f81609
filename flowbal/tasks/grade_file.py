"""Grades a file of responses with the grader that training uses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from flowbal.errors import InputError
from flowbal.recipe.loader import validate
from flowbal.recipe.schema import Grading
from flowbal.records import SUCCESS_REWARD, Problem
from flowbal.tasks.cells import Row, cell_text, name_key, printable, unpacked
from flowbal.tasks.columns import USUAL_NAMES, Column, cell_at
from flowbal.tasks.grading.pool import GraderPool
from flowbal.tasks.grading.rewards import BUILT_IN
from flowbal.tasks.rows import UnusableRow, read_problem
from flowbal.tasks.tables import read_rows

RESPONSE_NAMES = ("response", "completion", "generation", "model_output", "output", "prediction")


@dataclass(frozen=True, slots=True)
class Verdict:
    row: int  # from 1
    correct: bool | None  # None if the row cannot be graded
    reward: float | None
    note: str | None = None  # why it cannot be graded, or that it met the time limit


def grade(
    file: str | Path,
    reward: str = "math",
    *,
    response_column: str | None = None,
    answer_column: str | None = None,
    timeout_seconds: float | None = None,
    workers: int | None = None,
) -> list[Verdict]:
    """One verdict for each row, in order. Needs no event loop, and so also works inside one."""
    settings = {"timeout_seconds": timeout_seconds, "workers": workers}
    pool = GraderPool(reward, validate(Grading, {key: value for key, value in settings.items() if value is not None}))
    rows = read_rows(file)
    need_answer = reward in BUILT_IN
    responses = _column(rows, [response_column] if response_column else RESPONSE_NAMES)
    columns = {field: found for field, names in USUAL_NAMES.items() if (found := _column(rows, names))}
    if answer_column:
        columns["answer"] = _column(rows, [answer_column])
    columns = {field: column for field, column in columns.items() if column and column != responses}
    if not responses:
        raise _no_column(file, rows, "response", response_column)
    if "answer" not in columns and (need_answer or answer_column):
        raise _no_column(file, rows, "answer", answer_column)

    verdicts, pending = {}, {}
    with pool:
        for number, row in enumerate(rows, 1):
            try:
                text = _response(cell_at(row, responses))
                pending[number] = pool.submit(text, _problem(row, number, columns, need_answer))
            except UnusableRow as reason:
                verdicts[number] = Verdict(number, None, None, str(reason))
        if not pending:
            raise InputError(f"{printable(str(file))}: no row can be graded (row 1: {verdicts[1].note})")
        for number, future in pending.items():
            value = future.result()
            note = "met the time limit" if value is None else None
            verdicts[number] = Verdict(number, (value or 0.0) >= SUCCESS_REWARD, value or 0.0, note)
    return [verdicts[number] for number in sorted(verdicts)]


def _column(rows: list[Row], names: Sequence[str]) -> Column:
    """The first of `names` that the file has, or (). A dot reaches into a nested column."""
    present = {name_key(name): name for row in rows for name in row}
    for name in names:
        if name_key(name) in present:
            return (present[name_key(name)],)
        if "." in name and any(cell_at(row, tuple(name.split("."))) is not None for row in rows):
            return tuple(name.split("."))
    return ()


def _no_column(file: str | Path, rows: list[Row], field: str, named: str | None) -> InputError:
    return InputError(
        f"{printable(str(file))}: no column '{printable(named or field)}'; "
        f"set --{field}-column to one of: {printable(', '.join(rows[0]))}"
    )


def _response(cell: object) -> str:
    if isinstance(items := unpacked(cell), list):
        if items and isinstance(items[-1], dict) and items[-1].get("role") == "assistant":
            cell = items[-1].get("content")
        elif len(items) > 1 and items is cell:
            raise UnusableRow("several responses in one row")
    if cell is None or isinstance(cell, dict):
        raise UnusableRow("no response")
    return cell_text(cell)


def _problem(row: Row, number: int, columns: dict[str, Column], need_answer: bool) -> Problem:
    """Read as training would read it, except that the question is optional, and a solution is never the gold."""
    if need_answer and not cell_text(cell_at(row, columns["answer"])).strip():
        raise UnusableRow("no answer")
    try:
        problem = read_problem(row, {"problem": ()} | columns, "", need_answer)
    except UnusableRow:
        stand_in = read_problem(row | {"": "?"}, columns | {"problem": ("",)}, "", need_answer)
        problem = replace(stand_in, problem="")
    return replace(problem, id=problem.id or f"row {number}")
