"""`flowbal export`: a checkpoint as a model that transformers and vLLM load."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

from flowbal.errors import InputError
from flowbal.model.files import find_model
from flowbal.run.checkpoints import Checkpoint
from flowbal.run.folder import MODEL_MARK, RunFolder
from flowbal.storage import plain_write_errors, whole_folder


def export(run: str | Path, folder: str | Path, *, merge: bool = True, base: str | None = None) -> Path:
    """`run` is a run's folder, meaning its newest checkpoint, or one checkpoint's.

    Without `merge`, a LoRA run gives a peft adapter. `base` is where the initial model is now, if it has moved.
    """
    checkpoint, target = find_checkpoint(Path(run)), Path(folder).resolve()
    if checkpoint is None:
        reason = "is neither a checkpoint nor a run that has one" if Path(run).exists() else "does not exist"
        raise InputError(f"{run} {reason}")
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise InputError(f"{folder} exists and is not empty")
    try:
        if not target.exists():
            write_model(checkpoint, target, merge, base)
        else:  # it may be a mount point or the working directory, so it stays, and the files move in
            write_model(checkpoint, draft := target / ".model", merge, base)
            for file in sorted(draft.iterdir(), key=lambda file: file.name == MODEL_MARK):
                file.rename(target / file.name)
            draft.rmdir()
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error}") from None
    return target


def find_checkpoint(path: Path) -> Checkpoint | None:
    return Checkpoint.open(path) if (path / "state.json").is_file() else RunFolder(path).checkpoints.newest()


def exported_step(folder: Path) -> int | None:
    return json.loads((folder / MODEL_MARK).read_text())["step"] if (folder / MODEL_MARK).is_file() else None


@patch.dict(os.environ, DS_ACCELERATOR="cpu")  # saving imports DeepSpeed, which would look for a GPU and warn
def write_model(checkpoint: Checkpoint, folder: Path, merge: bool, base: str | None = None) -> None:
    import torch
    from safetensors.torch import load_file
    from transformers import AutoTokenizer, GenerationConfig
    from transformers.utils.logging import disable_progress_bar

    from flowbal.model.loading import load_model, lora_config

    disable_progress_bar()
    settings = checkpoint.recipe().model
    files = find_model(base or settings.name)
    checkpoint.check({"model.name": files.fingerprint()})
    model = saved = load_model(files.folder, settings.dtype)
    if settings.lora:
        from peft import get_peft_model

        saved = get_peft_model(model, lora_config(settings.lora))
        saved.peft_config["default"].base_model_name_or_path = files.name
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    with torch.no_grad():
        for path in checkpoint.path.glob("weights-*.safetensors"):
            for name, values in load_file(path).items():
                if name in weights:  # a method's own head is no part of the model
                    weights.pop(name).copy_(values)
    if weights:
        raise InputError(f"{checkpoint.path} has no weights for {next(iter(weights))}")
    model.generation_config = GenerationConfig()  # transformers refuses to save some settings that it loads
    with whole_folder(folder) as draft, plain_write_errors(folder):
        if settings.lora and not merge:
            saved.save_pretrained(draft, save_embedding_layers=False)
        else:
            (saved.merge_and_unload() if settings.lora else model).save_pretrained(draft)
            (draft / "generation_config.json").unlink(missing_ok=True)
            for original in files.folder.glob("generation_config.json"):
                shutil.copyfile(original, draft / original.name)
        AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False).save_pretrained(draft)
        (draft / MODEL_MARK).write_text(json.dumps({"step": checkpoint.step}))
