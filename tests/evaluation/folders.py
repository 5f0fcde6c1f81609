"""Writes run folders as training does, from made-up numbers."""

import json
from pathlib import Path

import numpy as np

from flowbal.evaluation.results import Attempt, Result, append_result
from flowbal.recipe.loader import dump_recipe, load_recipe

BASE = {"steps": 4, "output_dir": "unused", "model": {"name": "tiny"}, "data": {"train": "sums"}}


def recipe(*overrides):
    return load_recipe(BASE, overrides)


def write_results(path, verdicts, *, seed=0, first=0):
    """`verdicts` has a row of attempts, or a single one, for each problem."""
    for index, row in enumerate(verdicts):
        attempts = [Attempt("text", bool(right), 5, True) for right in np.atleast_1d(row)]
        append_result(path, Result(str(index), f"problem {first + index}", "1", seed, attempts))


def write_run(folder, settings, verdicts=(1, 1, 0, 0), *, steps=None, name="sums", first=0, response="four"):
    """Accuracy rises evenly from 0 to that of `verdicts`. Every second step is evaluated, and a step takes 10 s."""
    folder, steps = Path(folder), settings.steps if steps is None else steps
    (folder / "samples").mkdir(parents=True)
    (folder / "recipe.yaml").write_text(dump_recipe(settings), encoding="utf-8")
    rows = [{"step": 0, "eval/accuracy": 0.0}]
    for step in range(1, steps + 1):
        rows.append({"step": step, "grad_norm": None, "time/step": 10.0})
        if step % 2 == 0:
            rows[-1]["eval/accuracy"] = float(np.mean(verdicts)) * step / settings.steps
            write_results(folder / "eval" / f"step-{step:06d}" / f"{name}.jsonl", verdicts, first=first)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sample = {"problem": "2 + 2?", "answer": "4", "response": response, "reward": 1.0, "tokens": 1, "finished": True}
    (folder / "samples" / "step-000001.jsonl").write_text(json.dumps(sample) + "\n")
    return folder
