"""Turns pydantic's errors into lines that name the recipe key and, for a typo, the nearest one."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from flowbal.recipe.base import MethodOptions

MAX_LINES = 8
ELSEWHERE = {  # what verl and TRL call a setting
    "learner.lr": ("learning_rate",),
    "steps": ("max_steps", "total_training_steps", "total_epochs", "num_train_epochs", "epochs"),
    "rollout.responses_per_prompt": ("n", "num_generations", "group_size"),
    "rollout.prompts_per_step": ("train_batch_size", "batch_size"),
    "rollout.max_response_tokens": ("max_completion_length", "max_response_length"),
    "rollout.max_prompt_tokens": ("max_prompt_length",),
}


def suggest(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    # A mistyped key also leaves the right one missing; the typo is the cause, so it comes first.
    details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    return "\n".join(_line(detail, root) for detail in details[:MAX_LINES])


def _line(detail: Any, root: type[BaseModel]) -> str:
    path = [str(part) for part in detail["loc"]]
    method = path.pop(1) if path[:1] == ["method"] and len(path) > 1 else None
    key, kind = ".".join(path), detail["type"]
    if kind == "extra_forbidden":
        owner = f" for method {method}" if method else ""
        return f"{key}: unknown key{owner}{_nearest_key(path, list(_keys(root, method)))}"
    if kind == "missing":
        return f"{key}: required"
    if kind == "union_tag_invalid":
        names = [name for name in detail["ctx"]["expected_tags"].replace("'", "").split(", ") if name != "custom"]
        tag = detail["ctx"]["tag"]
        return f"method.name: {tag!r} is not one of {', '.join(names)} or file.py:Class{suggest(tag, names)}"
    if kind == "value_error":
        return ": ".join(filter(None, [key, str(detail["ctx"]["error"])]))
    if path == ["method"] and isinstance(detail["input"], str):
        return f"method: should be a mapping; did you mean method.name={detail['input']:.80}?"
    message = "should be a mapping of keys to values" if kind == "model_type" else detail["msg"].removeprefix("Input ")
    return f"{key}: {message.partition(', unable to')[0]}, not {detail['input']!r:.80}"


def _nearest_key(path: list[str], keys: list[list[str]]) -> str:
    *section, word = [part for part in path[:-1] if not part.isdigit()] + path[-1:]
    siblings = [key[-1] for key in keys if key[:-1] == section]
    misplaced = [key for key in keys if key[-1] == word]
    misplaced += [[key] for key, names in ELSEWHERE.items() if word in names]
    if not misplaced and (nearest := difflib.get_close_matches(word.lower(), siblings, n=1, cutoff=0.4)):
        misplaced = [[*section, *nearest]]
    if misplaced:
        return f"; did you mean {'.'.join(misplaced[0])}?"
    return f"; the keys here are {', '.join(dict.fromkeys(siblings))}"


def _keys(section: type[BaseModel], method: str | None) -> Iterator[list[str]]:
    for name, field in section.model_fields.items():
        yield [name]
        for child in subsections(field.annotation):
            if not issubclass(child, MethodOptions) or method in (None, method_name(child)):
                yield from ([name, *key] for key in _keys(child, method))


def method_name(options: type[BaseModel]) -> str:
    name = options.model_fields["name"]
    return "custom" if name.is_required() else name.default


def subsections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from subsections(argument)
