"""Paths, and writes that a crash cannot leave half done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, text: str) -> None:
    draft = _aside(path, "partial")
    draft.write_text(text, encoding="utf-8")
    flush_to_disk(draft)
    draft.replace(path)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields a draft folder, which takes the place of `path` once the block has ended well."""
    draft = _aside(path, "partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in (*draft.iterdir(), draft):
            flush_to_disk(file)
        remove_folder(path)
        draft.rename(path)
        flush_to_disk(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """It loses its name first, so that nobody mistakes the remains for the whole."""
    if path.exists():
        remains = _aside(path, "removed")
        shutil.rmtree(remains, ignore_errors=True)
        shutil.rmtree(path.rename(remains))


def _aside(path: Path, state: str) -> Path:
    return path.with_name(f".{path.name}.{state}")


@contextmanager
def plain_write_errors(path: Path) -> Iterator[None]:
    """safetensors reports a full disk with an error of its own."""
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None


def user_path(name: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` would raise on `~typo`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def step_name(step: int) -> str:
    return f"step-{step:06}"


def by_step(folder: Path) -> dict[int, Path]:
    """The entries of `folder` that are named for a step, in order."""
    numbers = {path: path.name.removeprefix("step-").removesuffix(".jsonl") for path in folder.glob("step-*")}
    return dict(sorted((int(number), path) for path, number in numbers.items() if number.isdecimal()))
