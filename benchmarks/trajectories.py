"""Step-wise sampling and scoring, beside one trajectory and one candidate at a time through stock transformers.

    python -m benchmarks.trajectories

Both sides run the same algorithms with the same seeds, on BlocksWorld. The plain side gives each query a pass of its
own and remembers nothing. Both skip the model where only one action is legal.
"""

import argparse
import asyncio
import time
from random import Random

import torch

from benchmarks.common import SMALL_MODEL, hardware, use_workers_allocator
from flowbal.model.loading import load_model
from flowbal.recipe.loader import load_recipe
from flowbal.rollout.pool import SamplerPool
from flowbal.rollout.steps.exploring import Explorer, Memory
from flowbal.rollout.steps.oracle import Oracle, together
from flowbal.rollout.steps.walker import Walker
from flowbal.rollout.worker import Sampler
from flowbal.run.inputs import read_inputs


def exploring(recipe, problems):
    """A training step's groups: samples, rewards and local search."""
    return [Explorer(recipe, Walker(own, recipe), Memory(), 1, i).trajectories() for i, own in enumerate(problems)]


def testing(recipe, problems):
    walker = Walker(problems[0], recipe)
    return [walker.finish(walker.start, Random(i), walker.sampling) for i in range(recipe.eval.responses_per_prompt)]


@torch.inference_mode()
def score_plainly(model, prompter, query):
    """A new adapter changes nothing, so the model is both the policy and the reference."""
    line = torch.tensor(prompter.line(query.line), device=model.device).long()
    ids = torch.cat([torch.tensor(prompter.plain(query.prompt), device=model.device), line[:-1]])
    logits = model(ids[None], logits_to_keep=len(line), use_cache=False).logits[0]
    return logits.float().log_softmax(-1)[range(len(line)), line].sum().item()


def run_plainly(model, prompter, plans):
    passes = 0
    for plan in plans:
        answers = None
        try:
            while True:
                answers = [score_plainly(model, prompter, query) for query in plan.send(answers)]
                passes += len(answers)
        except StopIteration:
            pass
    return passes


async def compare(arguments, dtype):
    source = f"data.train={{subset: {arguments.steps}-step, max_problems: {arguments.problems}}}"
    overrides = [source, f"model={{name: {arguments.model}, dtype: {dtype}}}", "rollout.engine=embedded"]
    recipe = load_recipe("smollm2-135m/for_blocksworld", overrides)
    inputs, pool = read_inputs(recipe), SamplerPool(1, recipe.rollout.max_sequences, deterministic=True)
    prompter, problems = inputs.prompter, inputs.stream.problems
    sampler = Sampler(recipe, inputs.files, inputs.limits, arguments.device, shared=True)
    await sampler.finish_update(0, None)
    pool.enlist(0, sampler)
    model = load_model(inputs.files.folder, dtype).to(arguments.device)

    async def ours(plans):
        oracle, start = Oracle(prompter, pool, inputs.limits.sampler_tokens, 0, {}), time.perf_counter()
        await oracle.run(together(plans))
        return time.perf_counter() - start, oracle.answers

    _, answers = await ours(exploring(recipe, problems[:1]))  # also both sides' warm-up
    gap = max(abs(score_plainly(model, prompter, query) - answers[query]) for query in list(answers)[::3])
    print(f"{dtype}: actions' log-probs differ by at most {gap:.2g}")
    if dtype == "float32":
        assert gap < 1e-3
        return
    for work in (exploring, testing):
        seconds = sorted([(await ours(work(recipe, problems)))[0] for _ in range(3)])[1]
        start = time.perf_counter()
        passes = run_plainly(model, prompter, work(recipe, problems))
        plain = time.perf_counter() - start
        print(f"{work.__name__}: plain {plain:.1f} s ({passes} passes), ours {seconds:.2f} s, {plain / seconds:.0f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--steps", type=int, default=6, help="the length of the plans")
    parser.add_argument("--problems", type=int, default=2, help="groups that explore together")
    arguments = parser.parse_args()
    use_workers_allocator(arguments.device)
    print(f"{arguments.model}, {arguments.steps}-step problems, {hardware(arguments.device)}")
    for dtype in ("float32", "bfloat16"):
        asyncio.run(compare(arguments, dtype))


if __name__ == "__main__":
    main()
