"""What a learner keeps in memory, and the micro-batch size and recomputation that follow. Needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from flowbal.errors import InputError
from flowbal.model.files import Shape
from flowbal.recipe.schema import Learner, Recipe
from flowbal.sync.buckets import MIN_BUCKETS

# Below the first, matrix products run slowly. Above the second they gain nothing more.
EFFICIENT_TOKENS = {"cuda": (4096, 32768), "cpu": (1280, 1280)}
SCORING_FACTOR = {"cuda": 4, "cpu": 1}  # a pass without gradient keeps no activations
USABLE_SHARE = 0.9  # the rest is for fragmentation, and for collectives' buffers
SLEEPING_SAMPLER_BYTES = 4 << 30  # its CUDA context and graphs stay on a shared GPU
CHUNK_LOGITS = {"cuda": 1 << 29, "cpu": 1 << 26}  # the head holds this many at a time
CPU_CACHE_LOGITS = 1 << 20  # on a CPU the float32 work on a chunk goes in blocks that stay in the cache
MAX_BUCKET_VALUES = 200_000_000  # gradients are reduced over the ranks this many at a time
SUB_GROUP_VALUES = 1_000_000_000  # ZeRO-3 steps the optimiser on this many at a time
REMEDIES = (
    "raise learner.workers, learner.zero_stage or learner.recompute_layers, set learner.offload_optimizer or "
    "model.lora, or lower rollout.max_response_tokens or learner.micro_batch_tokens"
)


@dataclass(frozen=True)
class Budget:
    training_tokens: int
    scoring_tokens: int
    recompute_layers: int


class Traits(NamedTuple):
    uses_reference: bool = False
    uses_hindsight: bool = False
    teacher_refresh_steps: int = 0
    top_k: int = 0


def activation_bytes(
    shape: Shape, value_bytes: int, tokens: int, recompute_layers: int, device: str = "cpu", lora: bool = False
) -> float:
    """What a training pass keeps for its backward pass, without compilation."""
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    normed = 2 * shape.hidden + queries + keys  # a norm keeps its input in float32, and for its weight the result too
    attention = 2 * (queries + keys) if device == "cuda" else 5 * queries  # a CPU copies keys and values for each head
    layer = 4 * normed + value_bytes * (2 * shape.hidden + 4 * shape.mlp + attention + (0 if lora else normed))
    kept = min(shape.layers, shape.layers - recompute_layers + 1)  # a recomputed layer is live while it has its turn
    return tokens * (kept * layer + recompute_layers * shape.hidden * value_bytes)


class Footprint:
    """One rank's tensors in bytes, as DeepSpeed allocates them. The recipe's `model.dtype` must be decided."""

    def __init__(self, recipe: Recipe, shape: Shape, device: str) -> None:
        self.shape, self.device, self.lora = shape, device, bool(recipe.model.lora)
        self.traits = Traits(**recipe.method.traits())
        self.stage, self.ranks = recipe.learner.zero_stage, recipe.learner.workers
        self.size = size = 2 if recipe.model.dtype == "bfloat16" else 4
        self.offload = recipe.learner.offload_optimizer and device == "cuda"
        self.trained = trained = _adapter_parameters(recipe, shape) or shape.parameters
        self.embedding = 0 if self.lora else shape.vocabulary * shape.hidden  # the largest tensor with a gradient
        self.bucket = min(MAX_BUCKET_VALUES, trained // 8)
        self.model = size * (shape.parameters + (trained if self.lora else 0))
        weights = self.model / (self.ranks if self.stage == 3 else 1)

        reference, hindsight, refresh_steps, top_k = self.traits
        initial = not self.lora and (reference or (hindsight and refresh_steps == 0))
        snapshot = hindsight and refresh_steps > (0 if top_k else 1)
        snapshot_bytes = weights if self.stage == 3 else size * trained
        gradients = 4 * trained / (1 if self.stage == 1 else self.ranks)
        if self.stage == 3:  # only this stage sums offloaded gradients on the host
            gradients = (0 if self.offload else gradients) + 4 * self.bucket
        elif size == 4:  # in float32 a micro-batch's gradient lies beside the sum
            gradients += 4 * trained / self.ranks
        slot = max(
            min(recipe.cluster.sync_bucket_megabytes * 2**20, size * trained / MIN_BUCKETS), size * self.embedding
        )
        self.sync = 0 if self.lora else 2 * slot
        self.resting = {
            "weights": weights,
            "frozen views": (weights if initial else 0) + (snapshot_bytes if snapshot else 0),
            "gradients": gradients,
            "optimiser": 0 if self.offload else 12 * trained / self.ranks,  # master weights, and Adam's two moments
        }

    def training(self, tokens: int, recompute_layers: int) -> float:
        """The most that a forward and backward pass add."""
        shape, size, embedding = self.shape, self.size, self.embedding
        kept = activation_bytes(shape, size, tokens, recompute_layers, self.device, self.lora)
        if self.stage == 3 and self.ranks > 1:  # a layer that is not recomputed keeps its gathered weights
            layers = min(shape.layers, shape.layers - recompute_layers + 2)  # one has its turn, one is prefetched
            kept += size * (layers * shape.layer_parameters + shape.vocabulary * shape.hidden)
        logits, chunk = tokens * shape.vocabulary, CHUNK_LOGITS[self.device]
        head = size * (logits + embedding) if logits <= chunk else size * (2 * chunk + embedding) + 4 * embedding
        head += tokens * shape.hidden * (4 + 3 * size)  # the last norm, and the head's input with its gradient
        if self.device == "cpu":
            head += 2 * 4 * min(logits, CPU_CACHE_LOGITS)
        if self.stage == 1:  # the backward pass trades the activations for a whole gradient in the working type
            return max(kept + head, size * (self.trained + embedding))
        reducing = size * (self.bucket + embedding) + 4 * max(self.bucket, embedding)
        return kept + max(head, reducing)

    def scoring(self, tokens: int) -> float:
        """The most that a pass without gradient adds: about half of one layer's activations, or the head's logits."""
        shape = self.shape
        layer = activation_bytes(shape, self.size, tokens, 0, self.device) / shape.layers
        return max(layer / 2, self.size * min(tokens * shape.vocabulary, 2 * CHUNK_LOGITS[self.device]))

    def between_passes(self) -> float:
        """The most that is added at the start, before the model is sharded and Adam has moments, or by an update."""
        if self.stage < 3:
            return 0
        flattened = 0 if self.offload else 4 * min(SUB_GROUP_VALUES, self.trained / self.ranks)
        return max(flattened, self.model - self.resting["optimiser"] * 2 / 3)


def _adapter_parameters(recipe: Recipe, shape: Shape) -> int:
    if recipe.model.lora is None:
        return 0
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    widths = {"q_proj": queries, "o_proj": queries, "k_proj": keys, "v_proj": keys}
    sides = sum(shape.hidden + widths.get(target, shape.mlp) for target in set(recipe.model.lora.targets))
    return shape.layers * recipe.model.lora.rank * sides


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
            f"GiB left; {REMEDIES}"
        )
    # Recomputation is given up in steps that should fit: no layer adds more than the least pass takes in all.
    recompute, used, per_layer = layers, least, 0.0
    while recompute and not settings.recompute_layers and used + per_layer <= free:
        step = min(recompute, max(1, int((free - used) / max(1.0, least))))
        if (more := peak(largest, recompute - step)) > free:
            break
        recompute, used, per_layer = recompute - step, more, (more - used) / step
    if settings.micro_batch_tokens is None and device == "cuda":
        tokens = largest if recompute else max(largest, min(most, int(largest * free / max(1.0, used))))
        while tokens > largest and peak(tokens, recompute) > free:  # the head's memory grows in jumps
            tokens = max(largest, tokens * 7 // 8)
    if settings.recompute_layers is not None:
        recompute = min(settings.recompute_layers, layers)
    return Budget(tokens, SCORING_FACTOR[device] * tokens, recompute)
