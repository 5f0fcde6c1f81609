"""From YAML files and `key=value` overrides to a checked `Recipe`. Runs no code, and opens no data or model."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from flowbal.errors import InputError, blaming
from flowbal.recipe.base import Section
from flowbal.recipe.messages import explain, suggest
from flowbal.recipe.methods import BUILT_IN
from flowbal.recipe.schema import Recipe
from flowbal.storage import user_path

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # after aliases are expanded
MAX_DEPTH = 32

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the recipes inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"

RecipeLike = str | Path | dict[str, Any] | Recipe


def load_recipe(recipe: RecipeLike, overrides: Sequence[str] = ()) -> Recipe:
    """`recipe` is a path, the name of a shipped recipe, or the settings themselves."""
    if isinstance(recipe, Recipe):
        settings = recipe.model_dump()
    elif isinstance(recipe, dict):
        settings = _extend(_merge({}, recipe), Path.cwd(), ())
    else:
        settings = _read(find_recipe(str(recipe), Path.cwd()), ())
    for override in overrides:
        settings = _merge(settings, parse_override(override))
    return validate(Recipe, settings)


def validate(section: Any, settings: dict[str, Any]) -> Any:
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        raise InputError(explain(error, section)) from None


def dump_recipe(recipe: Recipe) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(recipe.model_dump(), text)
    return text.getvalue()


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat = {}
    for key, value in settings.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat


def shipped_recipes() -> list[str]:
    return sorted(path.relative_to(SHIPPED).with_suffix("").as_posix() for path in SHIPPED.rglob("*.yaml"))


def find_recipe(name: str, folder: Path) -> Path:
    shipped = name.removeprefix("recipes/").removesuffix(".yaml")
    for path in (folder / user_path(name), SHIPPED / f"{shipped}.yaml"):
        if path.is_file():
            return path.resolve()
    nearby = [path.name for path in folder.glob("*.y*ml")]
    raise InputError(f"no recipe file or shipped recipe {name!r}{suggest(shipped, [*shipped_recipes(), *nearby])}")


def parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{override!r} is not an override; write key=value, as in learner.lr=1e-6")
    value = _parse(text, key)
    for part in reversed(key.strip().split(".")):
        value = {part: value}
    return value


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path in children or len(children) > MAX_DEPTH:
        raise InputError(f"extends: {path} extends itself, or is more than {MAX_DEPTH} files deep")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: a recipe may have {MAX_BYTES:,} bytes at most")
    settings = _parse(path.read_bytes(), str(path))
    if not isinstance(settings, dict):
        raise InputError(f"{path}: a recipe is a YAML mapping of keys to values")
    _anchor_paths(settings, path.parent)
    return _extend(settings, path.parent, (*children, path))


def _extend(settings: dict[str, Any], folder: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    parent = settings.pop("extends", None)
    if parent is None:
        return settings
    with blaming("extends"):
        path = find_recipe(str(parent), folder)
    return _merge(_read(path, children), settings)


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        # YAML 1.2, in which 1e-6 is a number and `no` is a word.
        value = YAML(typ="safe", pure=True).load(text)
        if any(count > MAX_VALUES for count, _ in enumerate(_values(value, 0))):
            raise InputError(f"more than {MAX_VALUES:,} values")
    except RecursionError:
        raise InputError(f"{origin}: nested more than {MAX_DEPTH} deep") from None
    except (YAMLError, ValueError, TypeError) as error:
        reason = str(error).split("\nTo suppress")[0].replace('in "<byte string>", ', "").strip()
        hint = " (it has no-break spaces; make them plain ones)" if "\\xa0" in ascii(text) else ""
        raise InputError(f"{origin}: not valid YAML{hint}: {reason}") from None
    return value


def _values(value: Any, depth: int) -> Iterator[Any]:
    if depth > MAX_DEPTH:
        raise RecursionError
    yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _values(child, depth + 1)


def _merge(base: Any, change: Any, key: str = "") -> Any:
    if not isinstance(change, dict):
        return str(change) if isinstance(change, Path) else change
    if isinstance(base, str) and key == "train":
        base = {"source": base}
    merged = dict(base) if isinstance(base, dict) else {}
    if key == "method" and merged.get("name") != change.get("name") and str(change.get("name")) in BUILT_IN:
        # Another method takes over the options that it has too, and leaves the old one's behind.
        old, new = (BUILT_IN.get(str(side.get("name")), Section).model_fields for side in (merged, change))
        merged = {name: value for name, value in merged.items() if name in new or name not in old}
    for name, value in change.items():
        merged[name] = _merge(merged.get(name), value, name)
    return merged


def _anchor_paths(settings: dict[str, Any], folder: Path) -> None:
    """A file that a recipe names is looked for beside the recipe first."""

    def anchor(value: Any, key: str = "source") -> Any:
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if isinstance(value, dict):
            return value | {key: anchor(value[key])} if key in value else value
        if not isinstance(value, str):
            return value
        file, colon, name = value.rpartition(":") if ".py:" in value else (value, "", "")
        path = folder / file
        is_ours = path.is_file() or (path / "config.json").is_file()
        return f"{path.resolve()}{colon}{name}" if is_ours else value

    for section, key in (("reward", ""), ("model", "name"), ("method", "name"), ("data", "train"), ("eval", "data")):
        if section in settings:
            settings[section] = anchor(settings[section], key)
