"""Which worker goes on which device. Arithmetic only, so that it can be shown without a cluster."""

import math
from dataclasses import dataclass
from pathlib import Path

from flowbal.errors import InputError
from flowbal.recipe.schema import Recipe

BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


@dataclass(frozen=True)
class Seat:
    bundle: int
    devices: tuple[int, ...]  # places among the bundle's GPUs


@dataclass(frozen=True)
class Layout:
    device: str  # cuda or cpu
    shared: bool
    bundles: list[dict[str, float]]  # Ray keeps a bundle on one node, and so a tensor-parallel engine too
    learners: list[Seat]
    samplers: list[Seat]

    def neighbours(self) -> list[list[int]]:
        """On shared devices: for each device of each sampler, the rank of a learner on it."""
        return [[self.learners.index(Seat(s.bundle, (device,))) for device in s.devices] for s in self.samplers]


def lay_out(recipe: Recipe, gpus: int, one_machine: bool, learners: int) -> Layout:
    samplers, width, wish = recipe.rollout.workers, recipe.rollout.tensor_parallel, recipe.cluster.placement
    device = ("cuda" if gpus else "cpu") if recipe.cluster.device == "auto" else recipe.cluster.device
    if device == "cpu":
        if wish == "shared" or (wish == "auto" and one_machine):
            return Layout(device, True, [{"CPU": 1}], [Seat(0, (0,))] * learners, [Seat(0, (0,) * width)] * samplers)
        each: dict[str, float] = {"CPU": 1}
        engine = each
    else:
        each, engine = {"GPU": 1}, {"GPU": width}
        can_share = learners >= samplers * width
        if wish == "shared" and learners and not can_share:
            raise InputError(
                f"cluster.placement: shared GPUs need a learner on each sampler GPU, but learner.workers is {learners} "
                f"and rollout.workers x rollout.tensor_parallel is {samplers * width}"
            )
        if can_share and (wish == "shared" or (wish == "auto" and gpus < learners + samplers * width)):
            bundles = [{"GPU": float(min(width, learners - i * width))} for i in range(math.ceil(learners / width))]
            seats = [Seat(rank // width, (rank % width,)) for rank in range(learners)]
            return Layout(device, True, bundles, seats, [Seat(i, tuple(range(width))) for i in range(samplers)])
    return Layout(
        device,
        False,
        [engine] * samplers + [each] * learners,
        [Seat(samplers + rank, (0,)) for rank in range(learners)],
        [Seat(i, tuple(range(width))) for i in range(samplers)],
    )


def resolve_auto(recipe: Recipe, device: str) -> Recipe:
    """The recipe with its `auto` engine and type decided."""
    recipe = recipe.model_copy(deep=True)
    if recipe.rollout.engine == "auto":
        needs_vllm = recipe.rollout.tensor_parallel > 1 or recipe.rollout.kv_cache_dtype == "fp8"
        recipe.rollout.engine = "vllm" if device == "cuda" or needs_vllm else "embedded"
    if device == "cpu" and recipe.rollout.kv_cache_dtype == "fp8":
        raise InputError("rollout.kv_cache_dtype: fp8 needs a GPU")
    if recipe.model.dtype == "auto":
        has_bfloat16 = device == "cuda" or BFLOAT16_FLAGS & set(Path("/proc/cpuinfo").read_text().split())
        recipe.model.dtype = "bfloat16" if has_bfloat16 else "float32"
    return recipe
