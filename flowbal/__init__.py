"""RL post-training of language models. Names are imported on first use, so that `import flowbal` is instant."""

import importlib
from typing import Any

_HOMES = {
    "InputError": "errors",
    "RunError": "errors",
    "Problem": "records",
    "Environment": "tasks.steps",
    "Recipe": "recipe.schema",
    "load_recipe": "recipe.loader",
    "train": "run.train",
    "plan": "run.plan",
    "check": "run.check",
    "export": "run.export",
    "evaluate": "run.evaluate",
    "compare": "run.compare",
    "diversity": "evaluation.diversity",
    "diagnose": "diagnostics.report",
    "load_problems": "tasks.data",
    "grade": "tasks.grade_file",
    "flowbalance_loss": "methods.standalone",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'flowbal' has no attribute {name!r}")
    return getattr(importlib.import_module(f"flowbal.{_HOMES[name]}"), name)
