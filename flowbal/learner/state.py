"""A checkpoint's tensors: whole and by name in safetensors files, so that any number of ranks can read them."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed import utils as fragments
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from flowbal.errors import InputError
from flowbal.learner.engine import Engine
from flowbal.learner.views import Views, local_values
from flowbal.storage import flush_to_disk, plain_write_errors
from flowbal.sync.buckets import in_buckets

FILE_BYTES = 1 << 30
MOMENTS = ("exp_avg", "exp_avg_sq")


def shape_of(weight: Any) -> tuple[int, ...]:
    return tuple(getattr(weight, "ds_shape", weight.shape))


def whole(weight: Any) -> Tensor:
    """A parameter's working values. Under ZeRO-3 this is a collective."""
    if not hasattr(weight, "ds_tensor"):
        return weight.data
    shard = local_values(weight)
    gathered = shard.new_empty(dist.get_world_size() * len(shard))
    dist.all_gather_single(gathered, shard)
    return gathered[: weight.ds_numel].view(weight.ds_shape)


def save_state(engine: Engine, views: Views, folder: Path) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sizes = {name: 4 * math.prod(shape_of(weight)) for name, weight in engine.scorer.trainable.items()}
    kinds = ["weights", *MOMENTS, *(["teacher"] if views.snapshot else [])]
    files = [(kind, names) for kind in kinds for names in in_buckets(sizes, FILE_BYTES)]
    # Gathering is a collective. Each rank keeps one file of a round, and then all write at once.
    for first in range(0, len(files), ranks):
        own: dict[str, Tensor] = {}
        for writer, (kind, names) in enumerate(files[first : first + ranks]):
            for name, tensor in _gather(engine, views, kind, names):
                if writer == rank:
                    own[name] = tensor.to("cpu", copy=True)
                del tensor  # before the next is gathered; a sampler may have left little room on this GPU
        if own:
            path = folder / f"{files[first + rank][0]}-{first + rank:05}.safetensors"
            with plain_write_errors(path):
                save_file(own, path)
            flush_to_disk(path)
    if rank == 0:
        (folder / "optimizer.json").write_text(json.dumps({"updates": engine.updates}))


def _gather(engine: Engine, views: Views, kind: str, names: list[str]) -> Iterator[tuple[str, Tensor]]:
    for name in names:
        weight = engine.scorer.trainable[name]
        if kind == "weights":
            yield name, fragments.safe_get_full_fp32_param(weight)
        elif kind in MOMENTS:
            yield name, fragments.safe_get_full_optimizer_state(weight, kind)
        elif views.snapshot and name in views.snapshot.trainable:
            yield name, whole(views.snapshot.trainable[name])


def load_state(engine: Engine, views: Views, folder: Path) -> None:
    trainable = engine.scorer.trainable
    for weight, values in _read(folder, "weights", trainable):
        sharded = hasattr(weight, "ds_tensor")
        (fragments.safe_set_local_fp32_param if sharded else fragments.safe_set_full_fp32_param)(weight, values)
    engine.reset_optimizer(json.loads((folder / "optimizer.json").read_text())["updates"])
    for kind in MOMENTS:
        for weight, values in _read(folder, kind, trainable):
            if hasattr(weight, "ds_tensor"):
                fragments.safe_set_local_optimizer_state(weight, values, kind)
            else:
                fragments.safe_set_full_optimizer_state(weight, values, kind)
    if views.snapshot:
        for weight, values in _read(folder, "teacher", views.snapshot.trainable):
            local_values(weight).copy_(values)


def _read(folder: Path, kind: str, weights: dict[str, Any]) -> Iterator[tuple[Any, Tensor]]:
    """Each parameter with its saved values: under ZeRO-3, this rank's shard of them."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in folder.glob(f"{kind}-*.safetensors")]
        homes = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        for name, weight in weights.items():
            if name not in homes:
                raise InputError(f"{folder} has no {kind} for {name}")
            values: torch.Tensor = homes[name].get_tensor(name)
            if hasattr(weight, "ds_tensor"):
                size = len(local_values(weight))
                shard = values.flatten()[dist.get_rank() * size :][:size]
                values = F.pad(shard, (0, size - len(shard)))
            yield weight, values
