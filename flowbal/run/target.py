"""What `flowbal eval` is pointed at: a run, a checkpoint, a peft adapter or a model."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from flowbal.errors import InputError
from flowbal.model.files import ModelFiles, find_model, fingerprint
from flowbal.recipe.loader import load_recipe
from flowbal.recipe.schema import Recipe
from flowbal.run.checkpoints import Checkpoint
from flowbal.run.export import exported_step, find_checkpoint, write_model
from flowbal.run.folder import RunFolder
from flowbal.storage import step_name, user_path

ADAPTER_FILE = "adapter_model.safetensors"
PLAIN_LORA_LACKS = ("use_dora", "use_rslora", "modules_to_save", "rank_pattern", "alpha_pattern")


@dataclass(frozen=True)
class Target:
    recipe: Recipe
    results: Path  # where they go by default
    checkpoint: Checkpoint | None = None
    folder: Path | None = None  # the trained weights as a model or an adapter, if they are at hand in that form

    def fingerprint(self, base: ModelFiles) -> str:
        own = self.folder if self.checkpoint is None else self.checkpoint.path
        return hashlib.sha256((base.fingerprint() + (fingerprint(own) if own else "")).encode()).hexdigest()

    @contextmanager
    def weights(self, base: ModelFiles, scratch: Path) -> Iterator[tuple[ModelFiles, bytes | None]]:
        """The model that samplers load, and the adapter that goes on top."""
        with tempfile.TemporaryDirectory(dir=scratch, prefix=".model-") as temporary:
            folder = self.folder
            if folder is None and self.checkpoint is not None:
                write_model(self.checkpoint, folder := Path(temporary) / "model", merge=False, base=base.name)
            if folder is None:
                yield base, None
            elif self.recipe.model.lora:
                yield base, (folder / ADAPTER_FILE).read_bytes()
            else:
                yield find_model(str(folder)), None


def find_target(name: str) -> Target:
    path = user_path(name).resolve()
    if checkpoint := find_checkpoint(path):
        run = checkpoint.path.parents[1] if checkpoint.path.parent.name == "checkpoints" else checkpoint.path
        model = RunFolder(run).model
        exported = model if exported_step(model) == checkpoint.step else None
        return Target(checkpoint.recipe(), run / "benchmarks" / step_name(checkpoint.step), checkpoint, exported)
    if recipe := RunFolder(path).recipe():  # its checkpoints may have been cleared away
        if not recipe.steps:
            return Target(recipe, path / "benchmarks" / step_name(0))
        model = RunFolder(path).model
        if (step := exported_step(model)) is None:
            raise InputError(f"{name} has neither a checkpoint nor a trained model yet")
        return Target(recipe, path / "benchmarks" / step_name(step), folder=model)
    results = Path("runs/eval") / "-".join((path if path.exists() else Path(name)).parts[-2:]).strip("/-")
    settings = {"steps": 1, "output_dir": str(results), "model": {"name": name}, "data": {"train": "none"}}
    if not (path / ADAPTER_FILE).is_file():
        return Target(load_recipe(settings), results)
    config = json.loads((path / "adapter_config.json").read_bytes())
    if extras := [key for key in PLAIN_LORA_LACKS if config.get(key)]:
        raise InputError(f"{name} is no plain LoRA adapter ({extras[0]}); merge it into its model first")
    lora = {"rank": config["r"], "alpha": config["lora_alpha"], "targets": config["target_modules"]}
    settings["model"] = {"name": config["base_model_name_or_path"], "lora": lora}
    return Target(load_recipe(settings), results, folder=path)
