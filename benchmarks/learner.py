"""Learner time for one step of FlowBalance, beside the plain schedule, on the standard workload.

    python -m benchmarks.learner LENGTHS.jsonl
    python -m benchmarks.learner LENGTHS.jsonl --device cuda --model 1.7b --shrink 1
    python -m benchmarks.learner LENGTHS.jsonl --device cuda --model 8b --shrink 1 --no-optimizer

The plain schedule runs the same passes for both forms, so it is timed once. Its optimiser is in bfloat16, which
flatters it.
"""

import argparse
import gc
import statistics
import tempfile
import time
from unittest.mock import patch

import torch

from benchmarks.common import SMALL_MODEL, Workload, get_model, hardware, use_workers_allocator
from benchmarks.plain import Plain
from flowbal.learner import worker
from flowbal.learner.engine import Engine, join_ranks
from flowbal.model.files import find_model
from flowbal.model.loading import load_model
from flowbal.recipe.loader import load_recipe
from flowbal.records import Limits
from tests.learner.harness import FORMS


class NoOptimizer(Engine):
    """Forward and backward passes alone, for a model whose optimiser does not fit."""

    def __init__(self, scorer, recipe, device):
        self.scorer = self.module = scorer.to(device)
        self.settings, self.device, self.updates = recipe.learner, device, 0

    def backward(self, scored, loss=0.0):
        (loss + 0 * scored.logprobs.sum()).backward()

    def update(self, denominator, lr):
        self.scorer.zero_grad()
        return 0.0

    def reset_optimizer(self, updates):
        self.scorer.zero_grad()


def timed(step, batches, repeats, device):
    """Median seconds and the loss of each batch, after a warm-up on one group."""
    step(batches[0][len(batches[0]) // 2 :][:1])
    results = []
    for groups in batches:
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            loss = step(groups)
            if device == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        results.append((statistics.median(seconds), loss))
    return results


def time_plain(files, batches, arguments):
    """Also fills in the sampler's log-probs, and returns each form's loss for the check."""
    policy, reference = (load_model(files.folder, "bfloat16").to(arguments.device) for _ in range(2))
    policy.gradient_checkpointing_enable()
    adam = torch.optim.AdamW(policy.train().parameters(), lr=0, fused=True)
    plain = Plain("flowbalance", policy, reference, reference, every_pass=True)

    def step(groups):
        plain.score(groups)
        plain.backward(groups)
        if not arguments.no_optimizer:
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1)
            adam.step()
        adam.zero_grad()
        losses = {}
        for group in groups:
            for i, response in enumerate(group.responses):
                response.logprobs = plain.scored[group.index, i][0].cpu().numpy()
        for plain.form in ("flowbalance_released", "flowbalance"):  # at a rate of 0, the policy stays the reference
            losses[plain.form] = statistics.mean(float(o) ** 2 for g in groups for o in plain.flow_plan(g).values())
        return losses

    return timed(step, batches, arguments.repeats, arguments.device)


def time_ours(files, batches, form, arguments):
    settings = {"steps": 1, "output_dir": "unused", "data": {"train": "unused"}, "learner": {"lr": 0, "zero_stage": 1}}
    recipe = load_recipe(settings | {"model": {"name": files.name, "dtype": "bfloat16"}}, FORMS[form] + arguments.set)
    learner = worker.Learner(recipe, files, 0, arguments.device)
    prompt, response = (round(tokens / arguments.shrink) for tokens in (150, 8192))
    engine = NoOptimizer if arguments.no_optimizer else Engine
    with patch.object(worker, "join_ranks"), patch.object(worker, "join_store"), patch.object(worker, "Engine", engine):
        budget = learner.start("", Limits(prompt, prompt + response, response, 0), False, None)["budget"]
    print(f"{form}: {budget}")

    def step(groups):
        learner.feed(1, groups)
        return learner.finish()["loss"]

    return timed(step, batches, arguments.repeats, arguments.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lengths")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--groups", type=int, default=8)
    parser.add_argument("--shrink", type=float, default=32, help="divides every length")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-optimizer", action="store_true")
    parser.add_argument("--set", nargs="*", default=[], metavar="key=value")
    arguments = parser.parse_args()
    use_workers_allocator(arguments.device)
    files, workload = find_model(get_model(arguments.model)), Workload(arguments.lengths)
    batches = {
        "standard": workload.groups(arguments.groups, arguments.shrink, files.shape.vocabulary),
        "all mixed": workload.groups(arguments.groups // 2, arguments.shrink, files.shape.vocabulary, all_mixed=True),
    }
    print(f"{arguments.model}, bfloat16, one rank, {hardware(arguments.device)}")
    plain = time_plain(files, list(batches.values()), arguments)
    with tempfile.TemporaryDirectory() as folder:
        join_ranks(torch.distributed.FileStore(f"{folder}/store"), 0, 1, torch.device(arguments.device))
        for form in ("flowbalance", "flowbalance_released"):
            gc.collect()
            results = time_ours(files, list(batches.values()), form, arguments)
            for (name, groups), (theirs, losses), (seconds, loss) in zip(batches.items(), plain, results, strict=True):
                assert abs(loss / losses[form] - 1) < 0.01, f"the losses differ: {loss} and {losses[form]}"
                tokens = sum(len(response.tokens) for group in groups for response in group.responses)
                print(
                    f"  {name}, {tokens:,} tokens: plain {theirs:.2f} s, ours {seconds:.2f} s, {theirs / seconds:.2f}x",
                    flush=True,
                )


if __name__ == "__main__":
    main()
