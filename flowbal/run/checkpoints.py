"""A run's checkpoints. Each appears whole or not at all, and an old one goes only once a newer one is there."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowbal.errors import InputError
from flowbal.recipe.loader import dump_recipe, load_recipe
from flowbal.recipe.schema import Recipe
from flowbal.records import Group, Problem, Response, Trajectory
from flowbal.storage import by_step, remove_folder, step_name, whole_folder

FORMAT = 1
FINGERPRINTED = {"model.name": "weights", "data.train": "problems"}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    fingerprints: dict[str, str]  # by recipe key

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            state = json.loads((path / "state.json").read_bytes())
            if state["format"] != FORMAT:
                raise InputError(f"{path} has format {state['format']}; this flowbal reads {FORMAT}")
            damaged = [name for name, size in state["files"].items() if (path / name).stat().st_size != size]
        except (OSError, json.JSONDecodeError, KeyError) as error:
            damaged = [repr(error)]
        if damaged:
            raise InputError(f"{path} is damaged ({damaged[0]}); move it away to go on from an earlier checkpoint")
        return cls(path, state["step"], state["fingerprints"])

    def recipe(self) -> Recipe:
        return load_recipe(self.path / "recipe.yaml")

    def check(self, fingerprints: dict[str, str]) -> None:
        for key, fingerprint in fingerprints.items():
            if self.fingerprints[key] != fingerprint:
                raise InputError(f"{key}: its {FINGERPRINTED[key]} are not those that {self.path} was trained with")

    def waiting_groups(self) -> list[Group]:
        return [_group(row) for row in json.loads((self.path / "waiting.json").read_bytes())]

    def memory(self) -> dict[str, Any]:
        """A step-wise run's replay buffers and reference scores."""
        return json.loads(path.read_bytes()) if (path := self.path / "memory.json").is_file() else {}


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path

    def newest(self) -> Checkpoint | None:
        return Checkpoint.open(paths[-1]) if (paths := self._paths()) else None

    @contextmanager
    def saving(
        self, step: int, recipe: Recipe, fingerprints: dict[str, str], waiting: Sequence[Group], memory: dict[str, Any]
    ) -> Iterator[Path]:
        """Yields the folder into which the learners write their tensors."""
        for remains in self.path.glob(".step-*"):
            shutil.rmtree(remains, ignore_errors=True)
        with whole_folder(self.path / step_name(step)) as draft:
            yield draft
            (draft / "recipe.yaml").write_text(dump_recipe(recipe), encoding="utf-8")
            (draft / "waiting.json").write_text(json.dumps(list(map(asdict, waiting)), default=np.ndarray.tolist))
            if memory:
                (draft / "memory.json").write_text(json.dumps(memory))
            files = {file.name: file.stat().st_size for file in sorted(draft.iterdir())}
            state = {"format": FORMAT, "step": step, "fingerprints": fingerprints, "files": files}
            (draft / "state.json").write_text(json.dumps(state, indent=1))
        for old in self._paths()[: -recipe.checkpoint.keep]:
            remove_folder(old)

    def _paths(self) -> list[Path]:
        return list(by_step(self.path).values())


def _group(row: dict[str, Any]) -> Group:
    def arrays(fields: dict[str, Any]) -> dict[str, Any]:
        kinds = {"tokens": np.int32, "logprobs": np.float32, "versions": np.int32, "prompt": np.int32}
        return fields | {name: np.array(fields[name], kinds[name]) for name in kinds if fields.get(name) is not None}

    parts: dict[str, Any] = {
        "problem": Problem(**row["problem"]),
        "responses": [Response(**arrays(response)) for response in row["responses"]],
        "hindsight_prompts": [np.array(prompt, np.int32) for prompt in row["hindsight_prompts"]],
        "trajectories": [Trajectory(**trajectory) for trajectory in row.get("trajectories", [])],
    }
    return Group(**arrays(row) | parts)
