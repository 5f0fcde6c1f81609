"""Schedules sampling jobs on replicas: the earliest first, each on the replica with the least in flight."""

import asyncio
import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from flowbal.errors import SamplerFault
from flowbal.records import Request, Response

# A job holds its room until its longest response ends, so it takes more than one batch of jobs to keep an engine full.
OVERSUBSCRIPTION = 2


@dataclass(order=True)
class _Job:
    order: tuple[int, int]
    requests: list[Request] = field(compare=False)
    result: "asyncio.Future[list[Response]]" = field(compare=False)


class SamplerPool:
    def __init__(self, replicas: int, max_sequences: int, deterministic: bool) -> None:
        self.replicas, self.deterministic = replicas, deterministic
        self.room = 0 if deterministic else OVERSUBSCRIPTION * max_sequences  # an idle replica takes any job
        self.samplers: dict[int, Any] = {}  # those that are alive
        self.load: dict[Any, int] = {}  # responses in flight, by sampler
        self.fault: asyncio.Future[SamplerFault] = asyncio.get_running_loop().create_future()
        self.alone = asyncio.Lock()  # for callers that take turns
        self._queue: list[_Job] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._numbers = itertools.count()
        self._busy_seconds, self._counted_until, self._paused = 0.0, asyncio.get_running_loop().time(), False

    def sample(self, groups: Sequence[list[Request]]) -> list["asyncio.Future[list[Response]]"]:
        """A future for each group. A group stays on one replica, which computes its prompt once."""
        if not self.deterministic:
            futures = [self._enqueue(requests) for requests in groups]
        else:
            # What a replica samples together must not depend on timing: it gets a fixed share, and nothing beside it.
            parts = {}
            for replica in range(min(self.replicas, len(groups))):
                share = range(replica, len(groups), self.replicas)
                job = self._enqueue([request for i in share for request in groups[i]])
                for i, end in zip(share, itertools.accumulate(len(groups[i]) for i in share), strict=True):
                    parts[i] = asyncio.ensure_future(_part(job, end - len(groups[i]), end))
            futures = [parts[i] for i in range(len(groups))]
        self._dispatch()
        return futures

    def enlist(self, replica: int, sampler: Any) -> None:
        self.samplers[replica], self.load[sampler] = sampler, 0
        if self.fault.done() and len(self.samplers) == self.replicas:
            self.fault = asyncio.get_running_loop().create_future()
        self._dispatch()

    def discharge(self, sampler: Any, fault: SamplerFault) -> None:
        """Its jobs are sampled again from the start, once they fail."""
        if self.load.pop(sampler, None) is not None:
            self.samplers = {replica: other for replica, other in self.samplers.items() if other is not sampler}
            if not self.fault.done():
                self.fault.set_result(fault)

    def set_paused(self, paused: bool) -> None:
        self._count_busy()
        self._paused = paused

    def busy_seconds(self) -> float:
        """The mean replica's time with work in hand, so far."""
        self._count_busy()
        return self._busy_seconds / self.replicas

    def _count_busy(self) -> None:
        now = asyncio.get_running_loop().time()
        if not self._paused:
            self._busy_seconds += (now - self._counted_until) * sum(map(bool, self.load.values()))
        self._counted_until = now

    def _enqueue(self, requests: list[Request]) -> "asyncio.Future[list[Response]]":
        job = _Job((requests[0].priority, next(self._numbers)), requests, asyncio.get_running_loop().create_future())
        heapq.heappush(self._queue, job)
        return job.result

    def _dispatch(self) -> None:
        self._count_busy()
        while self._queue and self.load:
            sampler, size = min(self.load, key=self.load.__getitem__), len(self._queue[0].requests)
            if self.load[sampler] and self.load[sampler] + size > self.room:
                return
            self.load[sampler] += size
            task = asyncio.create_task(self._run(sampler, heapq.heappop(self._queue)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run(self, sampler: Any, job: _Job) -> None:
        try:
            responses = await sampler.sample(job.requests)
            if not job.result.done():
                job.result.set_result(responses)
        except SamplerFault as fault:
            heapq.heappush(self._queue, job)
            self.discharge(sampler, fault)
        except Exception as error:
            job.result.set_exception(error)
        self._count_busy()
        if sampler in self.load:
            self.load[sampler] -= len(job.requests)
        self._dispatch()


async def _part(job: "asyncio.Future[list[Response]]", start: int, end: int) -> list[Response]:
    return (await job)[start:end]
