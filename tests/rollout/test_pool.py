"""The scheduler, on stand-ins whose timing the test decides."""

import asyncio

import numpy as np

from flowbal.errors import SamplerFault
from flowbal.records import Request, Sampling
from flowbal.rollout.groups import Rollouts
from flowbal.rollout.pool import SamplerPool
from flowbal.tasks.stream import PromptStream
from tests.support import tiny


class Replica:
    def __init__(self):
        self.jobs, self.gate = [], asyncio.get_running_loop().create_future()

    async def sample(self, requests):
        self.jobs.append(requests)
        await self.gate
        return [request.seed for request in requests]


def group(index, size=2):
    return [Request(np.zeros(1), Sampling(1), 10 * index + i, index) for i in range(size)]


async def start(max_sequences, deterministic=False):
    pool, replicas = SamplerPool(2, max_sequences, deterministic), [Replica(), Replica()]
    for number, replica in enumerate(replicas):
        pool.enlist(number, replica)
    return pool, replicas


def test_groups_stay_whole_and_go_to_the_lighter_replica_earliest_first():
    async def main():
        pool, (first, second) = await start(max_sequences=3)
        futures = pool.sample([group(4), group(0, size=6), group(2), group(1), group(3)])
        await asyncio.sleep(0)
        assert [[job[0].priority for job in own.jobs] for own in (first, second)] == [[0], [1, 2, 3]]
        second.gate.set_result(None)
        assert await futures[0] == [40, 41]
        assert not futures[1].done()

    asyncio.run(main())


def test_a_lost_replicas_groups_are_sampled_again():
    async def main():
        pool, (first, second) = await start(max_sequences=8, deterministic=True)
        futures = pool.sample([group(i) for i in range(3)])
        await asyncio.sleep(0)
        first.gate.set_exception(SamplerFault("gone"))
        second.gate.set_result(None)
        assert await asyncio.gather(*futures) == [[0, 1], [10, 11], [20, 21]]
        assert [[request.seed for request in job] for job in second.jobs] == [[10, 11], [0, 1, 20, 21]]
        assert str(pool.fault.result()) == "gone"

    asyncio.run(main())


def test_seeds_differ_by_step_prompt_and_sample_and_admission_is_paced(tmp_path):
    async def seeds(*overrides):
        pool, replicas = await start(max_sequences=99)
        recipe = tiny.recipe(tmp_path, tmp_path, "steps=9", "rollout.max_staleness=2", *overrides)
        Rollouts(recipe, PromptStream([None], [np.zeros(1)], 0, 4), pool, None, None).admit(1)
        await asyncio.sleep(0)
        return [request.seed for replica in replicas for job in replica.jobs for request in job]

    first = asyncio.run(seeds())
    assert len(set(first)) == len(first) == 3 * 4 * 4
    assert first == asyncio.run(seeds())
    assert not set(first) & set(asyncio.run(seeds("seed=1")))
