"""Learner ranks in processes that outlive a test, since starting one takes longer than most tests."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_learner = None


class Ranks:
    def __init__(self, count, device="cpu"):
        self.count, self.device = count, device
        self.store = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("spawn")
        self.processes = [ProcessPoolExecutor(1, context) for _ in range(count)]

    def start(self, recipe, checkpoint=None):
        recipe = recipe.model_copy(deep=True)
        recipe.learner.workers = self.count
        store = str(Path(self.store.name) / "store")
        return self._all(_start, recipe, store, checkpoint, self.device)

    def call(self, method, *arguments):
        return self._all(_call, method, *arguments)

    def run(self, function, *arguments):
        """`function(learner, *arguments)` on every rank."""
        return self._all(_run, function, *arguments)

    def close(self):
        for process in self.processes:
            for child in process._processes.values():
                child.kill()
            process.shutdown()

    def _all(self, function, *arguments):
        futures = [process.submit(function, rank, *arguments) for rank, process in enumerate(self.processes)]
        return next(iter([future.result(timeout=240) for future in futures]))


def _start(rank, recipe, store, checkpoint, device):
    global _learner
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": device}
    os.environ["CUDA_VISIBLE_DEVICES"] = str(rank) if device == "cuda" else ""
    import torch

    from flowbal.learner import worker
    from flowbal.model.files import find_model
    from flowbal.records import Limits

    torch.set_num_threads(1)
    if torch.distributed.is_initialized():
        worker.join_ranks = lambda *_: None  # a process joins once
        torch.compiler.reset()
    _learner = worker.Learner(recipe, find_model(recipe.model.name), rank, device)
    return _learner.start(store, Limits(16, 64, 48, 64), False, checkpoint)


def _call(rank, method, *arguments):
    return getattr(_learner, method)(*arguments)


def _run(rank, function, *arguments):
    return function(_learner, *arguments)
