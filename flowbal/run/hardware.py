"""The devices that a plan is made for: as stated, or as found on this machine. Needs no torch."""

import math
import os
import subprocess
from dataclasses import dataclass, replace

import psutil

from flowbal.errors import InputError
from flowbal.recipe.schema import Recipe


@dataclass(frozen=True)
class Chip:
    name: str
    memory: float  # bytes
    flop_rate: float  # dense bfloat16, a second
    bandwidth: float  # bytes a second


# NVIDIA's figures for the SXM cards.
GPUS = {
    "a100": Chip("A100", 80e9, 312e12, 2.04e12),
    "h100": Chip("H100", 80e9, 989e12, 3.35e12),
    "h200": Chip("H200", 141e9, 989e12, 4.8e12),
}


@dataclass(frozen=True)
class Hardware:
    chip: Chip
    gpus: int
    gpus_per_node: int = 8


def local_gpus() -> list[Chip]:
    """A card of another kind has its own memory, and an H100's rates."""
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
        cards = [(name, float(mebibytes) * 2**20) for name, mebibytes in (line.rsplit(",", 1) for line in lines)]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cards = cards[: len([device for device in visible.split(",") if device not in ("", "-1")])]
    kinds = [next((kind for kind in GPUS if kind in name.lower()), "h100") for name, _ in cards]
    return [replace(GPUS[kind], name=name, memory=memory) for kind, (name, memory) in zip(kinds, cards, strict=True)]


def find_hardware(
    recipe: Recipe, gpus: int | None, gpus_per_node: int, gpu: str | None, gpu_memory: float | None
) -> Hardware:
    """What is not stated comes from this machine's GPUs, or else from what the recipe asks for."""
    for option, value in (("--gpus", gpus), ("--gpus-per-node", gpus_per_node), ("--gpu-memory", gpu_memory)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{option}: must be above 0")
    if gpu is not None and gpu not in GPUS:
        raise InputError(f"--gpu: {gpu} is not one of {', '.join(GPUS)}; for another card, give --gpu-memory")
    stated, device = gpus or gpu or gpu_memory, recipe.cluster.device
    if stated and device == "cpu":
        raise InputError("cluster.device: the recipe runs on CPUs; set cluster.device=cuda to plan it for GPUs")
    local = [] if device == "cpu" or recipe.cluster.address else local_gpus()
    if not (stated or local or device == "cuda"):
        return Hardware(Chip("CPU", psutil.virtual_memory().total / recipe.learner.workers, 400e9, 20e9), 0)
    chip = local[0] if local and not gpu else GPUS[gpu or "h100"]
    sampling = 0 if recipe.cluster.placement == "shared" else recipe.rollout.workers * recipe.rollout.tensor_parallel
    count = gpus or len(local) or recipe.learner.workers + sampling
    return Hardware(replace(chip, memory=gpu_memory * 1e9 if gpu_memory else chip.memory), count, gpus_per_node)
