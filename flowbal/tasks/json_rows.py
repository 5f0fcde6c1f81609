"""Rows of a JSON or JSON Lines file. The content decides which it is, since names often lie."""

import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import IO, Any

from flowbal.errors import InputError
from flowbal.tasks.cells import Row, WrittenFloat

DECODER = json.JSONDecoder(parse_float=WrittenFloat, strict=False)
NOT_SPACE = re.compile(r"[^\s\ufeff]")  # joined files carry their byte-order marks along


def json_rows(file: IO[bytes], choose_split: Callable[[list[str]], str]) -> Iterator[Row]:
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    values = _values(io.TextIOWrapper(file, encoding))
    head = list(islice(values, 2))
    if len(head) == 1 and isinstance(head[0], dict):
        head = [_rows_of_object(head[0], choose_split)]
    rows = (_named(row) for value in chain(head, values) for row in (value if isinstance(value, list) else [value]))
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f"row {number} is not a JSON object with named columns")
        yield row


def _named(row: Any) -> Any:
    """BlocksWorld's lists of problems have no column names."""
    is_listed = isinstance(row, list) and row and str(row[0]).lower().endswith(".pddl")
    return dict(zip(("path", "plan", "length"), row, strict=False)) if is_listed else row


def _values(text: IO[str]) -> Iterator[Any]:
    """Line by line, so that a long file never sits in memory, until a value turns out to span lines."""
    for number, line in enumerate(text, 1):
        try:
            yield from list(_decode(line))
        except json.JSONDecodeError as line_error:
            try:
                yield from _decode(line + text.read())
            except json.JSONDecodeError as rest_error:
                # Where a line of JSON Lines is cut short, the parser only stumbles on the next one.
                error = line_error if number > 1 and len(line.strip()) > 1 else rest_error
                place = number + error.doc.count("\n", 0, min(error.pos, len(error.doc.rstrip())))
                raise InputError(f"broken JSON on line {place}: {error.msg.removesuffix(' at')}") from None


def _decode(text: str) -> Iterator[Any]:
    end = 0
    while start := NOT_SPACE.search(text, end):
        value, end = DECODER.raw_decode(text, start.start())
        yield value


def _rows_of_object(document: Row, choose_split: Callable[[list[str]], str]) -> list[Any]:
    """A file that is one object holds lists of rows by name, or columns, or rows by id, or a single row."""
    values = list(document.values())
    tables = [
        name
        for name, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and "role" not in value[0]
    ]
    if tables:
        return document[choose_split(tables)]
    if all(isinstance(value, list) and len(value) == len(values[0]) > 1 for value in values) and len(values) > 1:
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    if not all(isinstance(value, dict) for value in values):
        return [document]
    if values and all(key.isdigit() for value in values for key in value):  # the default of pandas' `to_json`
        return [{name: column.get(index) for name, column in document.items()} for index in values[0]]
    return [{"id": name, **row} for name, row in document.items()]
