"""Single values of a table: finding them by name, and turning them into text."""

import ast
import json
import math
import re
from typing import Any

from flowbal import terminal
from flowbal.errors import InputError

Row = dict[str, Any]
MAX_DEPTH = 32


class WrittenFloat(float):
    """A JSON number that remembers its spelling: `str` gives `1.50`, with every digit."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


def name_key(name: str) -> str:
    """`Final Answer`, `finalAnswer` and `final_answer` are one name."""
    return re.sub(r"[\s_-]", "", name).casefold()


def cell_text(cell: Any) -> str:
    """A cell as text, empty if it holds none. The items of a list are joined by commas."""
    if isinstance(cell, list):
        return ", ".join(filter(None, map(cell_text, cell)))
    if type(cell) is float:  # a column of integers turns into floats as soon as one of them is missing
        return "" if math.isnan(cell) else repr(cell).removesuffix(".0")
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    return "" if cell is None or isinstance(cell, dict) else str(cell)


def unpacked(cell: Any) -> Any:
    """CSV has no lists or objects, so exports write them as JSON or Python text. `[1, 2]` stays an interval."""
    if isinstance(cell, str) and re.match(r"""(\[\s*\{?|\{)\s*["']""", cell):
        for parse in (json.loads, ast.literal_eval):
            try:
                return plain(parse(cell))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell


def plain(cell: Any, depth: int = 0) -> Any:
    """A copy made only of what strict JSON can hold."""
    if depth > MAX_DEPTH:
        raise InputError(f"a value is nested more than {MAX_DEPTH} levels deep")
    if isinstance(cell, dict):
        return {str(key): plain(value, depth + 1) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return [plain(value, depth + 1) for value in cell]
    if isinstance(cell, float):
        return float(cell) if math.isfinite(cell) else None
    return cell if cell is None or isinstance(cell, str | int) else str(cell)


def printable(text: str, limit: int = 300) -> str:
    """Text from a data set on one line, with no character that a terminal would obey."""
    return terminal.printable(text[:limit]) + "..." * (len(text) > limit)
