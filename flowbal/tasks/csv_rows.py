"""Rows of a CSV or TSV file, as programs and spreadsheets write them. Every cell stays text."""

import csv
import io
import json
import logging
import re
from collections.abc import Collection, Iterator
from itertools import zip_longest
from typing import IO

from flowbal.errors import InputError
from flowbal.tasks.cells import Row, name_key, printable

log = logging.getLogger(__name__)

DECIMAL_COMMA = re.compile(r"-?\d[\d.\s]*,\d+")
DELIMITERS = ",\t;|"
MAX_TITLE_ROWS = 30


def csv_rows(file: IO[bytes], names: Collection[str]) -> Iterator[Row]:
    """`names` are columns that the file may have; they tell its header from any titles above it."""
    text = io.StringIO(_decode(file), newline="")
    csv.field_size_limit(2**31 - 1)
    titles, delimiter, header = _find_header(text, {name_key(name) for name in names})
    padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    header = [name.strip() for name in header]
    if twice := next((name for name in header if name and header.count(name) > 1), None):
        raise InputError(f"two columns are named '{printable(twice)}'")

    text.seek(titles)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = first_line = text.getvalue().count("\n", 0, titles) + 1
    comma_may_be_decimal = delimiter == ";"  # spreadsheets use semicolons where that is so
    try:
        for cells in reader:
            bare = [cell.strip() for cell in cells]
            if any(bare[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under {len(header)} names; quote cells that hold {delimiter!r}")
            if comma_may_be_decimal and (number := next(filter(DECIMAL_COMMA.fullmatch, bare), None)):
                log.warning(f"{file.name}, line {line}: {number!r} is kept as written; a decimal needs a point")
                comma_may_be_decimal = False
            if any(bare) and bare != header:  # joined files repeat the header
                yield {name: cell for name, cell in zip_longest(header, cells) if name}
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"broken CSV on line {line}: {error}") from None


def _decode(file: IO[bytes]) -> str:
    data = file.read()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        # Excel's plain CSV. Valid Unicode is never put to the guesser, which can take a UTF-8 minus sign for this.
        from charset_normalizer import from_bytes

        if (legacy := from_bytes(data, cp_isolation=["cp1252"]).best()) is None:
            raise
        log.warning(f"{file.name} is not UTF-8, and is read as Windows-1252")
        return str(legacy)


def _find_header(text: io.StringIO, keys: set[str]) -> tuple[int, str, list[str]]:
    """The header's offset, delimiter and cells: the first line with a known name, or else the first with any text."""
    candidates = []
    for _ in range(MAX_TITLE_ROWS):
        offset, line = text.tell(), text.readline()
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter), [])
            known = sum(name_key(cell).strip('"') in keys for cell in cells)
            if any(cell.strip() for cell in cells):
                candidates.append(((min(known, 2), -offset, len(cells)), offset, delimiter, cells))
    if not candidates:
        raise InputError("it has no rows")
    return max(candidates, key=lambda candidate: candidate[0])[1:]
