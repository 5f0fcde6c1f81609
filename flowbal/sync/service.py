"""The weight-sync service: brings every sampler to one version of the learners' weights. Runs in the driver."""

import asyncio
from collections.abc import Sequence
from typing import Any

from flowbal.errors import SamplerFault


class WeightSync:
    """`learners` and `samplers` are remote workers. The samplers must be paused while it publishes."""

    def __init__(self, learners: Sequence[Any], dtype: str, lora: bool, tensor_parallel: int) -> None:
        self.learners, self.dtype, self.lora, self.tensor_parallel = learners, dtype, lora, tensor_parallel
        self.ticks = 0

    async def share(self, samplers: Sequence[Any], neighbours: Sequence[Sequence[int]]) -> None:
        """`neighbours` names, for each device of each sampler, the learner on it."""
        layout = await self.learners[0].send("describe")
        self.ticks = len(layout) + 1
        routes = [{"handles": [await self.learners[rank].send("share") for rank in ranks]} for ranks in neighbours]
        await asyncio.gather(
            *(s.receive("sync_connect", layout, self.dtype, route) for s, route in zip(samplers, routes, strict=True))
        )

    async def broadcast(self, samplers: Sequence[Any], store: str) -> None:
        """Learner 0 and every sampler device form one group."""
        layout = await self.learners[0].send("describe")
        self.ticks = len(layout) + 2
        size = 1 + len(samplers) * self.tensor_parallel
        routes = [{"store": store, "first_rank": rank, "size": size} for rank in range(1, size, self.tensor_parallel)]
        await asyncio.gather(
            self.learners[0].send("join", store, 0, size),
            *(s.receive("sync_connect", layout, self.dtype, route) for s, route in zip(samplers, routes, strict=True)),
        )

    async def publish(self, samplers: Sequence[Any], version: int, adapter: bytes | None = None) -> None:
        """Without learners, the samplers keep the weights that they loaded, and get `adapter`."""
        await asyncio.gather(*(sampler.begin_update() for sampler in samplers))
        if self.lora and self.learners:
            adapter = (await asyncio.gather(*(learner.adapter() for learner in self.learners)))[0]
        for tick in range(self.ticks):
            results = await asyncio.gather(
                *(learner.send("tick", tick) for learner in self.learners),
                *(sampler.receive("sync_tick", tick, tick == self.ticks - 1) for sampler in samplers),
            )
            if not results[0]:
                raise SamplerFault("the weight broadcast lost a sampler")
        await asyncio.gather(*(sampler.finish_update(version, adapter) for sampler in samplers))
