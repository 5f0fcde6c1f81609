"""A SIMULATION of the paper's run on 32 H100s: the real loop and scheduler, on a virtual clock, with stand-in workers.

    python -m benchmarks.simulation LENGTHS.jsonl

A sampler's time for a token is that of reading its weights and cache once. A learner's time is the FLOP of the passes
that the real method asks for, on the real schedule of micro-batches. Communication between learners is left out.
"""

import argparse
import asyncio
import selectors
import tempfile
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np

from benchmarks.common import PROMPT_TOKENS, Workload
from flowbal.learner.packing import Bundle, schedule
from flowbal.methods import Outcome, build_method
from flowbal.model.files import Shape
from flowbal.recipe.loader import load_recipe
from flowbal.records import Problem, Response
from flowbal.rollout.groups import Rollouts
from flowbal.run.cluster import Connection
from flowbal.run.dashboard import Dashboard
from flowbal.run.fleet import Fleet
from flowbal.run.folder import RunFolder
from flowbal.run.loop import Loop
from flowbal.run.watch import Watch
from flowbal.tasks.stream import PromptStream

SHAPE = Shape(36, 4096, 12288, 32, 8, 128, 151936, False, 40960)
# Assumptions, not measurements of flowbal.
MEMORY_BYTES_PER_SECOND, FLOP_PER_SECOND, SYNC_SECONDS = 2.9e12, 460e12, 1.0
CACHE_TOKENS = {
    False: 50e9 / (2 * SHAPE.kv_values_per_token),
    True: 36e9 / (2 * SHAPE.kv_values_per_token),
}  # by shared
MICRO_BATCH_TOKENS, TOKENS_AT_A_TIME = 10240, 32


class VirtualClock(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of waiting for it."""

    def __init__(loop):
        class Jumping(selectors.DefaultSelector):
            def select(self, timeout=None):
                loop.now += timeout or 0
                return super().select(0)

        loop.now = 0.0
        super().__init__(Jumping())

    def time(self):
        return self.now


class Sampler:
    def __init__(self, drawn, cache_tokens):
        self.drawn, self.cache_tokens, self.version, self.rows = drawn, cache_tokens, 0, []
        self.running, self.cached = asyncio.Event(), 0
        self.task = asyncio.ensure_future(self.decode())

    async def sample(self, requests):
        priority, future = requests[0].priority, asyncio.get_running_loop().create_future
        lengths, rewards = self.drawn(priority)
        rows = [SimpleNamespace(priority=priority, length=n, made=0, version=None, done=future()) for n in lengths]
        self.rows = sorted(self.rows + rows, key=lambda row: row.priority)
        await asyncio.gather(*(row.done for row in rows))
        blanks = [np.zeros(row.length, np.int32) for row in rows]
        return [Response(b, b, b + row.version, True, str(r)) for b, row, r in zip(blanks, rows, rewards, strict=True)]

    async def decode(self):
        while await self.running.wait():
            sizes = np.cumsum([PROMPT_TOKENS + row.made for row in self.rows[:256]])
            batch = self.rows[: np.searchsorted(sizes, self.cache_tokens)]
            tokens = sizes[len(batch) - 1] if batch else 0
            # What was sampled before but is not in the cache, after an update or for want of room, is computed again.
            prefill, self.cached = max(0, tokens - self.cached), tokens + TOKENS_AT_A_TIME * len(batch)
            read = 2 * (SHAPE.parameters + tokens * SHAPE.kv_values_per_token) / MEMORY_BYTES_PER_SECOND
            await asyncio.sleep(TOKENS_AT_A_TIME * read + 2 * SHAPE.parameters * prefill / FLOP_PER_SECOND)
            for row in batch:
                row.made, row.version = (
                    row.made + TOKENS_AT_A_TIME,
                    self.version if row.version is None else row.version,
                )
                if row.made >= row.length:
                    self.rows.remove(row)
                    self.cached -= PROMPT_TOKENS + row.made
                    row.done.set_result(None)

    async def pause(self, sleep=False):
        self.running.clear()
        self.cached = 0


class SimulatedFleet(Fleet):
    async def feed(self, step, groups):
        method, passes = build_method(self.recipe.method), {"score": [], "first": [], "later": []}
        for group in groups:
            responses = group.responses
            donors = [i for i, response in enumerate(responses) if response.success][:2]
            contexts = [next((donor for donor in donors if donor != i), None) for i in range(len(responses))]
            needs = method.needs(
                Outcome(step, [r.reward for r in responses], [len(r.tokens) for r in responses], contexts)
            )
            first = group.index % 256 < 256 / self.recipe.learner.updates_per_step
            work = [
                ("score", group.prompt, needs.reference),
                ("first" if first else "later", group.prompt, needs.policy),
            ]
            for donor in donors:
                prefix = np.concatenate([group.prompt, responses[donor].tokens])
                work.append(("score", prefix, [i for i in needs.hindsight if contexts[i] == donor]))
            for kind, prefix, chosen in work:
                passes[kind] += [Bundle(prefix, {(group.index, i): responses[i].tokens for i in chosen})] * bool(chosen)
        self.later = getattr(self, "later", []) + passes["later"]
        await asyncio.sleep(self.seconds(passes["score"], 4) + 3 * self.seconds(passes["first"], 1))

    def seconds(self, bundles, batches):
        rounds = schedule(bundles, self.recipe.learner.workers, batches * MICRO_BATCH_TOKENS, SHAPE)
        return sum(max(sum(b.flop(SHAPE) for b in share) for share in shares) for shares in rounds) / FLOP_PER_SECOND

    async def on_learners(self, method, *arguments):
        await asyncio.sleep(3 * self.seconds(self.__dict__.pop("later"), 1))
        return {"loss": 0.0, "learner/skipped_updates": 0}

    async def _publish(self):
        await self._sleep()
        await asyncio.sleep(SYNC_SECONDS)
        for sampler in self._samplers():
            sampler.version = self.version
            sampler.running.set()


class Graders:
    timeouts = 0

    async def grade(self, texts, problem):
        return list(map(float, texts))


async def simulate(lengths, steps, samplers, learners, staleness):
    counts = [f"rollout.workers={samplers}", f"learner.workers={learners}", f"rollout.max_staleness={staleness}"]
    recipe = load_recipe("qwen3-8b/flowbalance", [*counts, f"steps={steps + 1}", "cluster.placement=auto"])
    fleet = SimulatedFleet(recipe, None, None, Connection(None, 32), Watch(0), learners)
    workload = Workload(lengths)
    drawn = [workload.draw() for _ in range(256 * (steps + 1))]
    for replica in range(samplers):
        fleet.pool.enlist(replica, Sampler(drawn.__getitem__, CACHE_TOKENS[fleet.layout.shared]))
    await fleet.publish(0)
    stream = PromptStream([Problem("", "", "")], [np.zeros(PROMPT_TOKENS, np.int32)], 0, 256)
    with tempfile.TemporaryDirectory() as name:
        folder, rollouts = RunFolder(Path(name)), Rollouts(recipe, stream, fleet.pool, Graders(), None)
        loop = Loop(recipe, None, fleet, rollouts, folder, Dashboard(recipe), {}, 0, 0)
        for step in range(1, steps + 1):
            await loop.step(step)
        rows = folder.metrics()[2:]  # the pipeline fills in the first two
    assert max(row["response/max_staleness"] for row in rows) <= staleness
    return [fmean(row[key] for row in rows) for key in ("time/step", "idle/samplers", "idle/learners")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lengths")
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    print("SIMULATION\nsamplers  learners  staleness  s/step  samplers idle  learners idle")
    for samplers, learners in ((16, 16), (20, 12), (32, 32)):
        for staleness in (0, 1):
            with asyncio.Runner(loop_factory=VirtualClock) as runner:
                seconds, *idle = runner.run(simulate(arguments.lengths, arguments.steps, samplers, learners, staleness))
            print(
                f"{samplers:8}  {learners:8}  {staleness:9}  {seconds:6.0f}  {idle[0]:13.0%}  {idle[1]:13.0%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
