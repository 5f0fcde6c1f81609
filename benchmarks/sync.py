"""A weight sync to a sampler on the same device: CUDA IPC into vLLM, or shared memory into the embedded sampler.

python -m benchmarks.sync
python -m benchmarks.sync --device cuda --model 8b
"""

import argparse
import asyncio
import os
import statistics
import time

import torch

from benchmarks.common import SMALL_MODEL, get_model, hardware
from flowbal.model.files import find_model
from flowbal.model.loading import load_model
from flowbal.recipe.loader import load_recipe
from flowbal.records import Limits
from flowbal.rollout.worker import Sampler
from flowbal.run.layout import resolve_auto
from flowbal.run.placement import QUIET
from flowbal.sync.service import WeightSync
from flowbal.sync.transport import Sender


class Learner:
    def __init__(self, model, bucket_bytes):
        weights = {name: weight.data for name, weight in model.named_parameters()}
        shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        self.sender = Sender(shapes, weights.__getitem__, torch.bfloat16, model.device, bucket_bytes)

    async def send(self, action, *arguments):
        return getattr(self.sender, action)(*arguments)


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default=SMALL_MODEL)
    arguments = parser.parse_args()
    os.environ |= QUIET
    files, device = find_model(get_model(arguments.model)), arguments.device
    recipe = resolve_auto(load_recipe("quickstart", ["model.dtype=bfloat16"]), device)
    learner = Learner(
        load_model(files.folder, "bfloat16").to(device), int(recipe.cluster.sync_bucket_megabytes * 2**20)
    )
    sampler = Sampler(recipe, files, Limits(0, 0, 0, 1024), device, shared=True)
    sync, seconds = WeightSync([learner], "bfloat16", lora=False, tensor_parallel=1), []
    await sampler.start()
    await sync.share([sampler], [[0]])
    for version in range(6):
        await sampler.pause(sleep=True)
        start = time.perf_counter()
        await sync.publish([sampler], version)
        seconds.append(time.perf_counter() - start)
    print(f"{arguments.model}, {hardware(device)}: {statistics.median(seconds[1:]):.3f} s a sync, waking included")


if __name__ == "__main__":
    asyncio.run(main())
