"""Tries the largest passes at start-up, so that a run does not die of memory hours later."""

import math
import time

import psutil
import torch
import torch.distributed as dist

from flowbal.errors import InputError
from flowbal.learner.engine import Engine
from flowbal.learner.memory import Budget, activation_bytes, choose_budget
from flowbal.learner.packing import Batch, filler
from flowbal.learner.views import Views
from flowbal.model.files import Shape
from flowbal.records import Limits

USABLE_SHARE = 0.9  # the rest is for fragmentation, and for collectives' buffers
SLEEPING_SAMPLER_BYTES = 4 << 30  # its CUDA context and graphs stay on a shared GPU


def probe(engine: Engine, views: Views, shape: Shape, limits: Limits, top_k: int, shared: bool) -> Budget:
    device, longest = engine.device, limits.prompt_tokens + limits.response_tokens
    if device.type == "cpu":  # there a failed try would end the process, so the peak is worked out instead
        size = engine.scorer.head.weight.element_size()
        free = _lowest(psutil.virtual_memory().available * USABLE_SHARE / dist.get_world_size(), device)
        return choose_budget(
            engine.settings, shape.layers, longest, "cpu", free, lambda *pass_: activation_bytes(shape, size, *pass_)
        )

    def peak(tokens: int, recompute_layers: int, scoring_tokens: int = 0) -> float:
        torch.cuda.reset_peak_memory_stats()
        engine.scorer.recompute_layers = recompute_layers
        scoring = Batch([filler(limits.hindsight_tokens + 1, limits.response_tokens + 1)], device)
        scored = engine.module(Batch([filler(2, tokens)], device), top_k=top_k)
        if top_k:  # the teacher then scores while the training pass's activations are live
            views.hindsight(scoring)
        engine.backward(scored)
        if scoring_tokens:
            views.policy(scoring)
            views.policy(Batch([filler(2, scoring_tokens)], device))
        engine.reset_optimizer(engine.updates)
        return -_lowest(resting - torch.cuda.max_memory_allocated(), device)

    torch.cuda.empty_cache()
    resting = torch.cuda.memory_allocated()
    free = _lowest(torch.cuda.mem_get_info()[0] * USABLE_SHARE - shared * SLEEPING_SAMPLER_BYTES, device)

    def peak_or_infinity(tokens: int, recompute_layers: int) -> float:
        try:
            return peak(tokens, recompute_layers)
        except torch.OutOfMemoryError:
            return math.inf

    budget = choose_budget(engine.settings, shape.layers, longest, "cuda", free, peak_or_infinity)
    try:
        peak(max(budget.training_tokens, longest), budget.recompute_layers, budget.scoring_tokens)
    except torch.OutOfMemoryError:
        raise InputError(
            f"{budget} does not fit the GPU; lower learner.micro_batch_tokens or raise learner.recompute_layers"
        ) from None
    return budget


def matrix_rate(dtype: torch.dtype, device: torch.device) -> float:
    """The FLOP/s that this device reaches on large matrix products."""
    size = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(size, size, device=device).to(dtype)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def _lowest(value: float, device: torch.device) -> float:
    """Over all ranks, which must come to the same choice."""
    tensor = torch.tensor(float(value), device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MIN)
    return tensor.item()
