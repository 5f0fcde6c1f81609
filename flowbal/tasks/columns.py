"""Which columns hold the problem, the answer, the solution and the id."""

from collections.abc import Iterator
from typing import Any

from flowbal.errors import InputError
from flowbal.tasks.cells import Row, name_key, printable, unpacked

Column = tuple[str, ...]  # a name, then the names inside it

USUAL_NAMES = {  # the earlier name wins
    "problem": ("problem", "question", "prompt", "messages", "query", "input"),
    "answer": (
        *("final_answer", "answer", "reward_model.ground_truth", "ground_truth", "gold_answer", "expected_answer"),
        *("correct_answer", "answers", "gold", "gt", "target", "label"),
    ),
    "solution": ("solution", "worked_solution", "solutions", "rationale", "extra_info.solution", "extra_info.answer"),
    "id": ("id", "unique_id", "problem_id", "uuid", "problem_idx", "idx", "index", "extra_info.index", "extra_info.id"),
}


def find_columns(sample: list[Row], named: dict[str, str], need_answer: bool) -> dict[str, Column]:
    """A column for each field that has one. `named` holds the user's choices."""
    filled: dict[Column, bool] = {}
    for row in sample:
        for column, cell in _walk(row):
            filled[column] = filled.get(column, False) or cell not in (None, "")

    def matches(name: str) -> list[Column]:
        alike = [column for column in filled if name_key(".".join(column)) == name_key(name)]
        return sorted(alike, key=lambda column: ".".join(column) != name)

    def missing(what: str) -> InputError:
        return InputError(f"{what}. Its columns are: {printable(', '.join(map('.'.join, filled)), 600) or 'none'}")

    columns = {}
    for field, name in named.items():
        if not matches(name):
            raise missing(f"columns.{field} is '{printable(name)}', but there is no such column")
        columns[field] = matches(name)[0]
    for field, names in USUAL_NAMES.items():
        free = [column for name in names for column in matches(name) if column not in columns.values()]
        if free and field not in columns:
            columns[field] = max(free, key=filled.__getitem__)
    if "problem" not in columns:
        raise missing("found no column of problems; name it in columns.problem")
    if need_answer and "answer" not in columns and "solution" not in columns:
        raise missing("found no column of answers; name it in columns.answer")
    return {field: columns[field] for field in USUAL_NAMES if field in columns}


def cell_at(row: Row, column: Column | None) -> Any:
    cell: Any = row if column else None
    for name in column or ():
        cell = cell if isinstance(cell, dict) else unpacked(cell)
        cell = cell.get(name) if isinstance(cell, dict) else None
    return cell


def _walk(row: Row, parent: Column = ()) -> Iterator[tuple[Column, Any]]:
    for name, cell in row.items():
        if isinstance(inner := unpacked(cell), dict) and len(parent) < 4:
            yield from _walk(inner, (*parent, name))
        else:
            yield (*parent, name), cell
