"""Reads run folders."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowbal.errors import InputError, blaming
from flowbal.evaluation.results import read_lines
from flowbal.recipe.loader import load_recipe
from flowbal.recipe.schema import Recipe
from flowbal.storage import by_step

ACCURACY = "eval/accuracy"


@dataclass(frozen=True)
class Run:
    folder: Path
    recipe: Recipe
    metrics: dict[int, dict[str, Any]]  # by step, in order

    @property
    def last_step(self) -> int:
        return max(self.metrics, default=0)

    @property
    def finished(self) -> bool:
        return self.last_step >= self.recipe.steps

    def series(self, key: str) -> dict[int, float]:
        values = {step: row.get(key) for step, row in self.metrics.items()}
        return {
            step: value for step, value in values.items() if isinstance(value, int | float) and math.isfinite(value)
        }

    def seconds_until(self, step: int) -> float:
        return sum(seconds for earlier, seconds in self.series("time/step").items() if earlier <= step)

    def evaluation(self, kind: str) -> tuple[int, Path] | None:
        """The newest step in `eval` or `benchmarks`, and its folder."""
        folders = {step: path for step, path in by_step(self.folder / kind).items() if any(path.glob("*.jsonl"))}
        # An evaluation during training is whole only once its accuracy is in the metrics.
        steps = folders.keys() & self.series(ACCURACY) if kind == "eval" else folders.keys()
        return (max(steps), folders[max(steps)]) if steps else None


def is_run(folder: Path) -> bool:
    return (folder / "recipe.yaml").is_file() and (folder / "metrics.jsonl").is_file()


def find_runs(root: Path) -> list[Path]:
    found = []
    for folder, children, _ in os.walk(root):
        # `os.walk` lists links to folders without entering them, and a link to a run is a fine way to pick one.
        linked = [path for child in children if (path := Path(folder, child)).is_symlink() and is_run(path)]
        if is_run(Path(folder)):
            children.clear()
            found.append(Path(folder))
        else:
            found += linked
    return sorted(found)


def read_run(folder: Path) -> Run:
    with blaming(str(folder / "recipe.yaml")):
        recipe = load_recipe(folder / "recipe.yaml")
    metrics = {}
    for number, row in read_lines(folder / "metrics.jsonl"):
        if not isinstance(row.get("step"), int):
            raise InputError(f"{folder / 'metrics.jsonl'}, line {number}: no step")
        metrics[row["step"]] = row
    return Run(folder, recipe, dict(sorted(metrics.items())))
