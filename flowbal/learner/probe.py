"""Tries the largest passes at start-up, so that a run does not die of memory hours later."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace

import psutil
import torch
import torch.distributed as dist

from flowbal.errors import InputError
from flowbal.learner.engine import Engine
from flowbal.learner.memory import (
    REMEDIES,
    SLEEPING_SAMPLER_BYTES,
    USABLE_SHARE,
    Budget,
    activation_bytes,
    choose_budget,
)
from flowbal.learner.packing import Batch, filler
from flowbal.learner.views import Views
from flowbal.model.files import Shape
from flowbal.records import Limits


def probe(engine: Engine, views: Views, shape: Shape, limits: Limits, top_k: int, shared: bool) -> Budget:
    device, longest = engine.device, limits.prompt_tokens + limits.response_tokens
    if device.type == "cpu":  # there a failed try would end the process, so the peak is worked out instead
        size = engine.scorer.head.weight.element_size()
        free = _lowest(psutil.virtual_memory().available * USABLE_SHARE / dist.get_world_size(), device)
        return choose_budget(
            engine.settings, shape.layers, longest, "cpu", free, lambda *pass_: activation_bytes(shape, size, *pass_)
        )

    torch.cuda.empty_cache()
    resting = torch.cuda.memory_allocated()
    free = _lowest(torch.cuda.mem_get_info()[0] * USABLE_SHARE - shared * SLEEPING_SAMPLER_BYTES, device)
    hindsight = Batch([filler(limits.hindsight_tokens + 1, limits.response_tokens + 1)], device)

    def measured(passes: Callable[[], object]) -> float:
        torch.cuda.reset_peak_memory_stats()
        try:
            passes()
        except torch.OutOfMemoryError:
            raise InputError(f"a learner's GPU cannot hold a pass on {longest:,} tokens; {REMEDIES}") from None
        return -_lowest(resting - torch.cuda.max_memory_allocated(), device)

    def training(tokens: int, recompute_layers: int) -> float:
        def passes() -> None:
            engine.scorer.recompute_layers = recompute_layers
            scored = engine.module(Batch([filler(2, tokens)], device), top_k=top_k)
            if top_k:  # the teacher then scores while the training pass's activations are live
                views.hindsight(hindsight)
            engine.backward(scored)
            engine.reset_optimizer(engine.updates)

        return measured(passes)

    def scoring(tokens: int) -> float:
        return measured(lambda: [views.policy(batch) for batch in (hindsight, Batch([filler(2, tokens)], device))])

    budget = choose_budget(engine.settings, shape.layers, longest, "cuda", free, training)
    while budget.scoring_tokens > longest and scoring(budget.scoring_tokens) > free:
        budget = replace(budget, scoring_tokens=budget.scoring_tokens // 2)
    if max(training(max(budget.training_tokens, longest), budget.recompute_layers), scoring(longest)) > free:
        raise InputError(f"{budget} does not fit a learner's GPU; {REMEDIES}")
    return budget


@functools.cache
def matrix_rate(dtype: torch.dtype, device: torch.device) -> float:
    """The FLOP/s that this device reaches on large matrix products. Ask once start-up has stopped competing."""
    size = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(size, size, dtype=dtype, device=device, generator=torch.Generator(device))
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
