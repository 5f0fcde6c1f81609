"""Loads what a recipe openly names, such as a reward or a method, as `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from flowbal.errors import InputError


def load_plugin(reference: str, key: str) -> Any:
    """`key` is the recipe key to blame."""
    location, _, name = reference.rpartition(":")
    try:
        module = _run_file(Path(location)) if location.endswith(".py") else importlib.import_module(location)
        return getattr(module, name)
    except Exception as error:
        raise InputError(f"{key}: cannot load {reference}: {type(error).__name__}: {error}") from error


def load_subclass(reference: str, base: type, key: str) -> Any:
    found = load_plugin(reference, key)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{key}: {reference} is not a subclass of flowbal's {base.__name__}")
    if missing := getattr(found, "__abstractmethods__", None):
        raise InputError(f"{key}: {reference} lacks {' and '.join(sorted(missing))}")
    return found


def _run_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"flowbal_plugin_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    sys.path.append(str(path.resolve().parent))  # so that the file can import its neighbours
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
