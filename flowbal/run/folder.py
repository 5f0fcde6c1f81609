"""A run's folder: who may write it, which recipe it belongs to, and its metrics and samples."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from flowbal.errors import InputError
from flowbal.evaluation.results import read_lines
from flowbal.recipe.changes import harmful_changes
from flowbal.recipe.loader import dump_recipe, load_recipe
from flowbal.recipe.schema import Recipe
from flowbal.records import Group
from flowbal.run.checkpoints import Checkpoints
from flowbal.storage import by_step, flush_to_disk, remove_folder, step_name, write_whole

log = logging.getLogger(__name__)

FORMAT = "1"
PACKAGES = ("flowbal", "torch", "transformers", "vllm", "deepspeed", "ray", "peft")
SAMPLED_GROUPS = 2
MODEL_MARK = "flowbal.json"  # says which step an exported model is


@contextmanager
def locked(path: Path, key: str) -> Iterator[None]:
    """The lock dies with its process, so a crash leaves none behind."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / ".lock", blocking=False)
        lock.acquire()
    except Timeout:
        raise InputError(f"{key}: another process is writing {path}") from None
    except OSError as error:
        raise InputError(f"{key}: cannot write {path}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def holds_files(path: Path) -> bool:
    return path.is_dir() and any(not entry.name.startswith(".") for entry in path.iterdir())


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.metrics_path, self.model = path, path / "metrics.jsonl", path / "model"
        self.checkpoints = Checkpoints(path / "checkpoints")

    def recipe(self) -> Recipe | None:
        """None unless a run made this folder."""
        file = self.path / "recipe.yaml"
        if not file.is_file() or b"\nversions:\n" not in file.read_bytes():
            return None
        recipe = load_recipe(file)
        if recipe.versions.get("format") != FORMAT:
            raise InputError(f"{self.path} has format {recipe.versions.get('format')}; this flowbal reads {FORMAT}")
        return recipe

    def check(self, recipe: Recipe) -> None:
        """Refuses a folder that is someone else's, or another recipe's."""
        earlier = self.recipe()
        if earlier is None and holds_files(self.path):
            raise InputError(f"output_dir: {self.path} holds files and is not a run's folder; choose another")
        newest = self.checkpoints.newest()
        if earlier is not None and (newest or any(row["step"] or not earlier.steps for row in self.metrics())):
            if changes := harmful_changes(earlier, recipe):
                raise InputError(
                    f"output_dir: {self.path} holds a run with other settings: {'; '.join(changes)}. "
                    "Choose another output_dir, or remove that folder"
                )
            scheduled = recipe.learner.final_lr is not None or recipe.method.name == "for"
            if newest and scheduled and newest.step < recipe.steps != earlier.steps:
                log.warning("steps has changed, and schedules span the whole run: their values jump at this step")
            if newest and newest.step > recipe.steps:
                raise InputError(f"steps: {self.path} has already trained {newest.step} steps")
        if self.model.exists() and not (newest and (self.model / MODEL_MARK).is_file()):
            raise InputError(f"output_dir: {self.model} is not the model of a checkpoint there; move it away")

    def write_recipe(self, recipe: Recipe) -> Recipe:
        versions = {"format": FORMAT} | {package: version(package) for package in PACKAGES}
        recipe = recipe.model_copy(update={"versions": versions})
        write_whole(self.path / "recipe.yaml", dump_recipe(recipe))
        return recipe

    def metrics(self) -> list[dict[str, Any]]:
        return [row for _, row in read_lines(self.metrics_path)]

    def is_evaluated(self, step: int) -> bool:
        return any(row["step"] == step and "eval/accuracy" in row for row in self.metrics())

    def rewind(self, step: int | None) -> None:
        """Forgets what came after a checkpoint, or everything, since it is about to happen again."""
        last = -1 if step is None else step
        self._rewrite([row for row in self.metrics() if row["step"] <= last])
        for kind, remove in (("samples", Path.unlink), ("eval", remove_folder)):
            for number, path in by_step(self.path / kind).items():
                if number > last:
                    remove(path)

    def append_metrics(self, row: dict[str, Any]) -> None:
        with self.metrics_path.open("a") as file:
            file.write(_line(row))
        flush_to_disk(self.metrics_path)  # a checkpoint must never be ahead of its metrics

    def amend_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        rows = {row["step"]: row for row in self.metrics()}
        rows[step] = rows.get(step, {"step": step}) | metrics
        self._rewrite(list(rows.values()))

    def eval_folder(self, step: int) -> Path:
        return self.path / "eval" / step_name(step)

    def write_samples(self, step: int, groups: Sequence[Group]) -> list[dict[str, Any]]:
        rows = [
            {"problem_id": group.problem.id, "problem": group.problem.problem, "answer": group.problem.answer}
            | dict(zip(("response", "reward", "tokens", "finished"), sample, strict=True))
            for group in groups[:SAMPLED_GROUPS]
            for sample in _samples(group)
        ]
        (self.path / "samples").mkdir(exist_ok=True)
        (self.path / "samples" / f"{step_name(step)}.jsonl").write_text("".join(map(_line, rows)))
        return rows

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        write_whole(self.metrics_path, "".join(map(_line, rows)))


def _samples(group: Group) -> Iterator[tuple[str, float, int, bool]]:
    for own in group.trajectories:
        tokens = sum(len(group.responses[taken].tokens) for taken, _ in own.choices)
        yield "\n".join(own.actions), float(own.solved), tokens, True
    for response in [] if group.trajectories else group.responses:
        yield response.text, response.reward, len(response.tokens), response.finished


def _line(row: dict[str, Any]) -> str:
    """JSON has no NaN."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}) + "\n"
