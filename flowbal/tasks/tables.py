"""Rows from a file or from the hub. Files are read directly: no cache, no network, and no guessing of types."""

import gzip
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

from flowbal.errors import InputError, blaming
from flowbal.storage import user_path
from flowbal.tasks.cells import Row, printable
from flowbal.tasks.columns import USUAL_NAMES
from flowbal.tasks.json_rows import json_rows

FORMATS = {".parquet": "parquet", ".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
FORMATS[".pddl"] = "pddl"
MAX_PDDL_BYTES = 1 << 20
OTHER_FILE_SUFFIXES = (".gz", ".txt", ".xlsx", ".xls", ".arrow", ".zip", ".yaml")
BATCH_ROWS = 4096


def is_hub_id(source: str) -> bool:
    return (
        re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", source, re.ASCII) is not None
        and not source.lower().endswith((*FORMATS, *OTHER_FILE_SUFFIXES))
        and not Path(source).exists()
    )


def file_format(source: str) -> str:
    """Raises InputError unless `source` is a file of a known format."""
    try:
        path = user_path(source)
        is_folder, exists = path.is_dir(), path.exists()
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot open it: {error}") from None
    if is_folder and any(path.glob("*.pddl")):
        return "pddl"
    if is_folder:
        raise InputError("this is a folder; name one file in it")
    if not exists:
        raise InputError("no such file")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in FORMATS:
        raise InputError(f"unknown format; the name must end in one of {', '.join(FORMATS)}")
    return FORMATS[suffix]


def read_rows(path: str | Path) -> list[Row]:
    """Every row of a file, in order. `cells.cell_text` gives a value as it was written."""
    with blaming(printable(str(path))):
        return list(read_table(str(path), names=["response"], allow_hub=False))


def read_table(
    source: str,
    *,
    split: str | None = None,
    subset: str | None = None,
    default_splits: Sequence[str] = ("train",),
    names: Collection[str] = (),
    allow_hub: bool = True,
    has_parts: Callable[[Row], object] | None = None,
) -> Iterator[Row]:
    """The rows of a file or a hub data set, in order, as a stream of dicts.

    An Arrow table would need one type a column, and all of a large file in memory. `names` are columns
    expected beside the usual ones. `has_parts` tells by the first row that the caller will apply `split` and `subset`.
    Errors leave it to the caller to name the source.
    """
    has_splits = False

    def choose_split(found: list[str]) -> str:
        nonlocal has_splits
        has_splits = True
        wanted = [split] if split else found if len(found) == 1 else default_splits
        if chosen := next((name for name in wanted if name in found), None):
            return chosen
        raise InputError(f"no split '{wanted[0]}'; set split to one of: {printable(', '.join(found))}")

    if allow_hub and is_hub_id(source):
        yield from _hub_rows(source, subset, choose_split)
        return
    kind, path = file_format(source), user_path(source)
    try:
        if kind == "pddl":
            yield from _pddl_rows(path)
            return
        with cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if kind == "parquet":
                rows = _parquet_rows(file)
            elif kind == "json":
                rows = json_rows(file, choose_split)
            else:
                from flowbal.tasks.csv_rows import csv_rows

                rows = csv_rows(file, [*names, *(name for usual in USUAL_NAMES.values() for name in usual)])
            if (first := next(rows, None)) is None:
                raise InputError("it has no rows")
            if (subset or (split and not has_splits)) and not (has_parts and has_parts(first)):
                raise InputError("a file has no subsets" if subset else "this file has no splits; leave split out")
            yield first
            yield from rows
    except InputError:
        raise
    except UnicodeError:
        raise InputError("it is not Unicode text; save it as UTF-8") from None
    except RecursionError:
        raise InputError("its values are nested too deeply") from None
    except (OSError, ValueError, OverflowError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read it as {kind}: {printable(str(error))}") from None


def _pddl_rows(path: Path) -> Iterator[Row]:
    """A row for each problem file, in the order of their numbers."""
    from charset_normalizer import from_bytes

    files = [file for file in path.glob("*.pddl") if "domain" not in file.stem.lower()] or [path]
    for file in sorted(files, key=lambda file: (len(file.name), file.name)):
        if file.stat().st_size > MAX_PDDL_BYTES:
            raise InputError(f"{printable(file.name)} has more than {MAX_PDDL_BYTES:,} bytes")
        yield {"path": file.name, "pddl": str(from_bytes(file.read_bytes()).best() or "")}


def _parquet_rows(file: IO[bytes]) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    for batch in ParquetFile(file).iter_batches(BATCH_ROWS, use_threads=False):
        yield from _arrow_rows(batch)


def _hub_rows(hub_id: str, subset: str | None, choose_split: Callable[[list[str]], str]) -> Iterator[Row]:
    import datasets  # which has not run code from a data set since its version 4

    # Talk to the hub alone, not to its download counter or its data set viewer.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    try:
        splits = datasets.load_dataset(hub_id, subset)
    except Exception as error:  # the hub client, its HTTP library and the readers share no base class
        raise InputError(f"no such file, and it could not be loaded from the hub: {printable(str(error))}") from None
    for batch in splits[choose_split(list(splits))].with_format("arrow").iter(BATCH_ROWS):
        yield from _arrow_rows(batch)


def _arrow_rows(batch: Any) -> list[Row]:
    for index, field in enumerate(batch.schema):
        if field.type == "float32":  # widened directly, 0.1 would become 0.10000000149
            batch = batch.set_column(index, field.name, batch[index].cast("string").cast("float64"))
    return batch.to_pylist()
