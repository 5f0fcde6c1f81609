"""A run's workers, as one: starts them, keeps their weights in step, and replaces samplers that fail."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import ray

from flowbal.errors import Fault, SamplerFault
from flowbal.model.files import ModelFiles
from flowbal.recipe.schema import Recipe
from flowbal.records import Group, Limits
from flowbal.rollout.pool import SamplerPool
from flowbal.run.cluster import Connection
from flowbal.run.layout import lay_out, resolve_auto
from flowbal.run.placement import Placement, worker_files
from flowbal.run.remote import Worker
from flowbal.run.watch import Stopped, Watch
from flowbal.sync.service import WeightSync

T = TypeVar("T")
START_SECONDS = 1800  # loading and compiling may take this long, however quick the steps are


class Fleet:
    def __init__(
        self, recipe: Recipe, files: ModelFiles, limits: Limits, connection: Connection, watch: Watch, learners: int
    ) -> None:
        self.layout = lay_out(recipe, connection.gpus, connection.private_folder is not None, learners)
        self.recipe = recipe = resolve_auto(recipe, self.layout.device)
        self.files, self.limits, self.connection, self.watch = files, limits, connection, watch
        self.pool = SamplerPool(recipe.rollout.workers, recipe.rollout.max_sequences, recipe.deterministic)
        self.learners: list[Worker] = []
        self.learners_sound = True
        self.version = 0
        self.adapter: bytes | None = None  # for samplers that have no learners
        self.stop = asyncio.wrap_future(watch.stop)

    def describe(self) -> str:
        layout, recipe = self.layout, self.recipe
        return (
            f"learners {len(layout.learners)}, {recipe.rollout.engine} samplers {len(layout.samplers)}, "
            f"{recipe.model.dtype} on {'shared' if layout.shared else 'separate'} {layout.device} devices"
        )

    @asynccontextmanager
    async def started(self, logs: Path, version: int = 0, checkpoint: Path | None = None) -> AsyncIterator[None]:
        """The samplers end up running, with the learners' weights."""
        timeout = self.recipe.cluster.schedule_timeout_seconds
        logs.mkdir(exist_ok=True)
        self.placement = Placement(self.layout, self.connection, timeout, logs, worker_files(self.recipe, self.files))
        self.version = version
        try:
            await self._unless_stopped(self._start(checkpoint))
            yield
        finally:
            self.placement.release()

    async def finished(self, futures: Iterable["asyncio.Future[T]"]) -> AsyncIterator[list[T]]:
        """Yields results as they come, all that are ready at once. Meanwhile, lost samplers are replaced."""
        done: list[asyncio.Future[T]] = []
        arrival, pending = asyncio.Event(), 0

        def arrive(future: "asyncio.Future[T]") -> None:
            done.append(future)
            arrival.set()

        for future in futures:  # waiting on all of them again for each result would be quadratic
            future.add_done_callback(arrive)
            pending += 1
        while pending:
            await self._first_of([asyncio.ensure_future(arrival.wait()), self.stop, self.pool.fault])
            if self.stop.done():
                raise Stopped
            if self.pool.fault.done():
                await self._replace_samplers()
            arrival.clear()
            wave, done[:] = done[:], []
            pending -= len(wave)
            if wave:
                yield [future.result() for future in wave]

    async def wait_for(self, futures: Sequence["asyncio.Future[T]"]) -> list[T]:
        async for _ in self.finished(futures):
            pass
        return [future.result() for future in futures]

    async def feed(self, step: int, groups: Sequence[Group]) -> None:
        without_text = [replace(g, responses=[replace(r, text="") for r in g.responses]) for g in groups]
        await self.on_learners("feed", step, ray.put(without_text))

    async def learn(self) -> dict[str, float]:
        """Ends the step that has been fed, and returns its metrics."""
        return await self.on_learners("finish")

    async def on_learners(self, method: str, *arguments: Any) -> Any:
        """Returns rank 0's result."""
        calls = asyncio.gather(*(getattr(learner, method)(*arguments) for learner in self.learners))
        self.learners_sound = False  # until all have answered
        results = await self._in_time(calls)
        self.learners_sound = True
        return results[0]

    async def sleep_samplers(self) -> None:
        """Samplers hand their devices to the learners, until the next `publish`."""
        self.pool.set_paused(True)
        await self._with_recovery(self._sleep)

    async def publish(self, version: int) -> None:
        self.version = version
        self.pool.set_paused(True)
        await self._with_recovery(self._publish)
        self.pool.set_paused(False)

    async def _start(self, checkpoint: Path | None) -> None:
        # A sampler takes what memory it finds, so on shared GPUs the learners go first.
        in_turn = self.layout.shared and self.layout.device == "cuda"
        learners = asyncio.ensure_future(self._start_learners(checkpoint))
        if in_turn:
            await learners
        await asyncio.gather(learners, self._start_samplers())
        await self._connect()
        await self._publish()

    async def _start_learners(self, checkpoint: Path | None) -> None:
        async def start(rank: int) -> Worker:
            learner = await self.placement.spawn("learner", rank, self.layout.learners[rank])
            await learner.build(self.recipe, self.files, rank, self.layout.device)
            return learner

        self.learners = await asyncio.gather(*map(start, range(len(self.layout.learners))))
        if self.learners:
            store = await self._host_store()
            arguments = store, self.limits, self.layout.shared, checkpoint
            self.traits = (await asyncio.gather(*(learner.start(*arguments) for learner in self.learners)))[0]

    async def _start_samplers(self) -> None:
        async def start(replica: int) -> None:
            sampler = await self.placement.spawn("sampler", replica, self.layout.samplers[replica])
            await sampler.build(self.recipe, self.files, self.limits, self.layout.device, self.layout.shared)
            await sampler.start()
            sampler.starting = False
            self.pool.enlist(replica, sampler)

        await asyncio.gather(*(start(i) for i in range(self.pool.replicas) if i not in self.pool.samplers))

    async def _connect(self) -> None:
        recipe = self.recipe
        self.sync = WeightSync(
            self.learners, recipe.model.dtype, bool(recipe.model.lora), recipe.rollout.tensor_parallel
        )
        if self.learners and not recipe.model.lora:
            if self.layout.shared:
                await self.sync.share(self._samplers(), self.layout.neighbours())
            else:
                await self.sync.broadcast(self._samplers(), await self._host_store())

    async def _publish(self) -> None:
        if self.layout.shared and self.learners:  # a new sampler has filled its GPU, and the transfer needs room
            await self._sleep()
        await self.sync.publish(self._samplers(), self.version, self.adapter)

    async def _with_recovery(self, action: Callable[[], Awaitable[Any]]) -> None:
        """Does `action` with a full set of samplers that have the current weights."""
        while True:
            if self.pool.fault.done():
                await self._replace_samplers()
            try:
                return await self._in_time(action())
            except SamplerFault as fault:
                self._discharge_all(fault)  # the others may be stuck half way through a broadcast

    async def _replace_samplers(self) -> None:
        """A fault in here is not caught: it restarts the whole fleet."""
        self.watch.report(self.pool.fault.result())
        if self.recipe.deterministic:  # the sync would cut the others' responses at a chance moment
            self._discharge_all(self.pool.fault.result())
        for worker in self.placement.workers:
            if worker.role == "sampler" and worker not in self.pool.load:
                worker.kill()
        await self._unless_stopped(self._start_samplers())
        await self._in_time(self._connect(), starting=True)
        await self._in_time(self._publish(), starting=True)

    def _discharge_all(self, fault: SamplerFault) -> None:
        for sampler in list(self.pool.load):
            self.pool.discharge(sampler, fault)

    async def _unless_stopped(self, starting: Awaitable[None]) -> None:
        future = asyncio.ensure_future(starting)
        await self._first_of([future, self.stop], starting=True)
        if not future.done():
            future.cancel()
            raise Stopped
        future.result()

    async def _sleep(self) -> None:
        await asyncio.gather(*(sampler.pause(True) for sampler in self._samplers()))

    async def _host_store(self) -> str:
        return await self.learners[0].host_store(self.connection.private_folder or self.learners[0].address)

    def _samplers(self) -> list[Worker]:
        if len(self.pool.samplers) < self.pool.replicas:
            raise self.pool.fault.result()
        return [self.pool.samplers[replica] for replica in range(self.pool.replicas)]

    async def _in_time(self, awaitable: Awaitable[T], starting: bool = False) -> T:
        future = asyncio.ensure_future(awaitable)
        await self._first_of([future], starting)
        return future.result()

    async def _first_of(self, futures: Sequence["asyncio.Future[Any]"], starting: bool = False) -> None:
        seconds = max(self.recipe.cluster.hang_timeout_seconds, START_SECONDS if starting else 0)
        done, _ = await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            raise Fault(f"no worker has answered for {seconds:g} s (cluster.hang_timeout_seconds)")
