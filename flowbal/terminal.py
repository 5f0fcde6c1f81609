"""Text for a terminal."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spells out control characters, so that a name cannot move the cursor or break a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def align(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first column is flush left, and the others flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    first, *widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in cells)
