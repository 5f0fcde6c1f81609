"""Chooses the micro-batch size and the recomputation from the memory at hand. Needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass

from flowbal.errors import InputError
from flowbal.model.files import Shape
from flowbal.recipe.schema import Learner

# Below the first, matrix products run slowly. Above the second they gain nothing more.
EFFICIENT_TOKENS = {"cuda": (4096, 32768), "cpu": (1280, 1280)}
SCORING_FACTOR = {"cuda": 4, "cpu": 1}  # a pass without gradient keeps no activations


@dataclass(frozen=True)
class Budget:
    training_tokens: int
    scoring_tokens: int
    recompute_layers: int


def activation_bytes(shape: Shape, value_bytes: int, tokens: int, recompute_layers: int) -> float:
    """What a training pass keeps for its backward pass, without compilation."""
    attention = (shape.heads + shape.kv_heads) * shape.head_dim
    layer = value_bytes * (4 * shape.hidden + 4 * shape.mlp + 3 * attention) + 4 * (2 * shape.hidden + attention)
    kept = min(shape.layers, shape.layers - recompute_layers + 1)  # a recomputed layer is live while it has its turn
    return tokens * (kept * layer + recompute_layers * shape.hidden * value_bytes)


def choose_budget(
    settings: Learner, layers: int, longest: int, device: str, free: float, peak: Callable[[int, int], float]
) -> Budget:
    """`peak(tokens, recompute_layers)` is the memory that a training pass takes. It is only asked what should fit."""
    fewest, most = EFFICIENT_TOKENS[device]
    tokens = settings.micro_batch_tokens or fewest
    largest = max(tokens, longest)
    least = peak(largest, layers)
    if least > free:
        raise InputError(
            f"a training pass on {largest:,} tokens needs {least / 2**30:.1f} GiB and a learner has {free / 2**30:.1f} "
            "GiB left; raise learner.workers or learner.zero_stage, set learner.offload_optimizer or model.lora, "
            "or lower rollout.max_response_tokens or learner.micro_batch_tokens"
        )
    # Measured on a short pass, since a long one with nothing recomputed may not fit.
    short = max(2, largest // layers)
    per_layer = max(1.0, (peak(short, 0) - peak(short, layers)) / max(1, layers - 1) * largest / short)
    recompute = settings.recompute_layers
    if recompute is None:
        recompute = max(0, layers - int((free - least) / per_layer))
    if settings.micro_batch_tokens is None and device == "cuda":
        room = 1 if recompute else free / (least + layers * per_layer)
        tokens = max(largest, min(most, int(largest * room)))
    return Budget(tokens, SCORING_FACTOR[device] * tokens, min(recompute, layers))
