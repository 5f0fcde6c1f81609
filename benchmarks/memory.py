"""The plan's learner memory beside the measured peak of tensor bytes, on two CPU ranks.

python -m benchmarks.memory
"""

import gc
import tempfile
import weakref
from pathlib import Path

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flowbal.records import Group, Problem, Response
from flowbal.run.plan import plan
from tests.support import tiny
from tests.support.ranks import Ranks

SIZES = {"5M": (4, 256, 4096), "20M": (6, 448, 8192), "60M": (8, 640, 16384)}  # layers, hidden, vocabulary
SETUPS = {
    "ZeRO-1": ["learner.zero_stage=1", "learner.recompute_layers=0"],
    "ZeRO-2, recomputed": ["learner.zero_stage=2", "learner.recompute_layers=99"],
    "ZeRO-3": ["learner.zero_stage=3", "learner.recompute_layers=0"],
    "ZeRO-3, recomputed": ["learner.zero_stage=3", "learner.recompute_layers=99"],
    "ZeRO-2, LoRA": ["learner.zero_stage=2", "learner.recompute_layers=0", "model.lora.rank=8"],
}
CASES = [
    *(("5M", setup) for setup in SETUPS),
    ("20M", "ZeRO-2, recomputed"),
    ("60M", "ZeRO-3, recomputed"),
    ("20M", "ZeRO-1"),
    ("60M", "ZeRO-3"),
]
PROMPT, RESPONSE, HINDSIGHT = 32, 1056, 128

_leftovers = weakref.WeakSet()  # the storages of earlier learners in this process


class PeakBytes(TorchDispatchMode):
    """Counts each storage from when it is first seen until it is freed."""

    def __init__(self):
        super().__init__()
        self.seen, self.now, self.peak = weakref.WeakSet(_leftovers), 0, 0
        self.count(_live_storages())

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.count(value.untyped_storage() for value in tree_leaves(result) if isinstance(value, torch.Tensor))
        return result

    def count(self, storages):
        for storage in storages:
            if storage not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


def _live_storages():
    gc.collect()
    return [value.untyped_storage() for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]


def _forget(_):
    _leftovers.update(_live_storages())


def _peak_of_a_step(learner):
    """Two micro-batches of the longest sequence on each rank, with the sync buckets in place."""
    random = np.random.default_rng(0)

    def tokens(count):
        return random.integers(0, learner.files.shape.vocabulary, count, np.int32)

    logprobs, versions = np.full(RESPONSE, -8, np.float32), np.zeros(RESPONSE, np.int32)
    responses = [Response(tokens(RESPONSE), logprobs, versions, True, "", i % 2, 0) for i in range(4)]
    learner.send("share")
    with PeakBytes() as memory:
        learner.feed(1, [Group(0, Problem("p", "", ""), tokens(PROMPT), responses, [tokens(HINDSIGHT)])])
        learner.finish()
    peak = torch.tensor(memory.peak)
    torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
    return int(peak)


def make_model(folder, size):
    layers, hidden, vocabulary = SIZES[size]
    heads = {"num_attention_heads": hidden // 32, "num_key_value_heads": hidden // 64, "head_dim": 32}
    widths = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "vocab_size": vocabulary}
    return tiny.make_model(folder, tied=size != "60M", num_hidden_layers=layers, **heads, **widths)


def planned_and_measured(ranks, model, setup):
    recipe = tiny.recipe(
        model,
        "unused",
        "model.dtype=bfloat16",
        f"rollout={{max_prompt_tokens: {PROMPT}, max_response_tokens: {RESPONSE}}}",
        f"hindsight.max_prompt_tokens={HINDSIGHT}",
        f"learner={{workers: {ranks.count}, micro_batch_tokens: {PROMPT + RESPONSE}}}",
        "cluster.sync_bucket_megabytes=1",
        *SETUPS[setup],
    )
    ranks.run(_forget)
    ranks.start(recipe)
    return sum(plan(recipe).estimate.learner.values()), ranks.run(_peak_of_a_step)


def main():
    ranks = Ranks(2)
    print("| Model | Setup | Planned MB | Measured MB | Error |")
    try:
        with tempfile.TemporaryDirectory() as folder:
            models = {size: make_model(Path(folder) / size, size) for size in SIZES}
            for size, setup in CASES:
                planned, measured = planned_and_measured(ranks, models[size], setup)
                figures = f"{planned / 1e6:.0f} | {measured / 1e6:.0f} | {planned / measured - 1:+.0%}"
                print(f"| {size} | {setup} | {figures} |", flush=True)
    finally:
        ranks.close()


if __name__ == "__main__":
    from benchmarks import memory  # the ranks must find their functions under this module's own name

    memory.main()
