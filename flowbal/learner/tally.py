"""A step's figures on one rank, and their sum over the ranks."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def from_all_ranks(value: Any) -> list[Any]:
    """Every rank calls its GPU number 0, so tensors arrive on the receiver's own."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Tally:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.terms: dict[str, list[Tensor]] = defaultdict(list)
        self.losses: dict[int, list[Tensor]] = defaultdict(list)  # by update
        self.seconds: dict[str, float] = defaultdict(float)
        self.flop = 0.0

    @contextmanager
    def timed(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds[f"time/{part}"] += time.perf_counter() - start

    def metrics(self, denominators: dict[int, float]) -> dict[str, float]:
        loss = sum(float(sum(self.losses[update])) / denominator for update, denominator in denominators.items())
        terms = {name: torch.cat(parts) for name, parts in self.terms.items() if parts}
        sums = {name: (float(values.sum()), len(values)) for name, values in terms.items() if len(values)}
        losses, flop, all_sums = zip(*from_all_ranks((loss, self.flop, sums)), strict=True)
        metrics = {"loss": sum(losses) / max(1, len(denominators)), "learner/flop": sum(flop), **self.seconds}
        for name in sorted({name for sums in all_sums for name in sums}):
            totals, counts = zip(*(sums[name] for sums in all_sums if name in sums), strict=True)
            metrics[name] = sum(totals) / sum(counts)
        return metrics
