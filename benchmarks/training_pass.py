"""Useful FLOP/s of the training pass, as a share of the device's own rate on large matrix products.

python -m benchmarks.training_pass LENGTHS.jsonl
python -m benchmarks.training_pass LENGTHS.jsonl --device cuda --model 8b --shrink 1 --tokens 8342 --compile
"""

import argparse
import time

import torch

from benchmarks.common import SMALL_MODEL, Workload, get_model, hardware, use_workers_allocator
from flowbal.learner.packing import Batch, Bundle, schedule
from flowbal.learner.probe import matrix_rate
from flowbal.learner.scorer import Scorer
from flowbal.model.files import find_model
from flowbal.model.loading import load_model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lengths")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--shrink", type=float, default=32)
    parser.add_argument("--tokens", type=int, default=2560, help="in a micro-batch")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    use_workers_allocator(arguments.device.type)
    files, device = find_model(get_model(arguments.model)), arguments.device
    groups = Workload(arguments.lengths).groups(3, arguments.shrink, files.shape.vocabulary)
    bundles = [Bundle(g.prompt, {(g.index, i): r.tokens for i, r in enumerate(g.responses)}) for g in groups]
    batches = [shares[0] for shares in schedule(bundles, 1, arguments.tokens, files.shape)]
    flop = 3 * sum(bundle.flop(files.shape) for batch in batches for bundle in batch)  # recomputation is not useful
    scorer = Scorer(load_model(files.folder, "bfloat16"), 1.0, arguments.compile).to(device)
    peak = matrix_rate(torch.bfloat16, device)
    print(f"{arguments.model}, {hardware(device.type)}: {peak / 1e12:.2f} TFLOP/s on matrix products")
    for scorer.recompute_layers in (0, files.shape.layers):
        for _ in range(2):  # the first round warms up
            start = time.perf_counter()
            for batch in batches:
                scorer(Batch(batch, device)).logprobs.sum().backward()
            scorer.head.weight.grad[0, 0].item()
            rate = flop / (time.perf_counter() - start)
        print(f"{scorer.recompute_layers} layers recomputed: {rate / 1e12:.2f} TFLOP/s, {rate / peak:.0%}")


if __name__ == "__main__":
    main()
