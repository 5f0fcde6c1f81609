"""Grades responses in worker processes, so that a runaway can be killed and nothing else is harmed."""

import asyncio
import os
import queue
import sys
import threading
from concurrent.futures import Future
from typing import Self

from flowbal.errors import RunError
from flowbal.recipe.schema import Grading
from flowbal.records import Problem
from flowbal.tasks.grading.process import GraderProcess, WorkerLost
from flowbal.tasks.grading.rewards import check_reward

MAX_DEFAULT_WORKERS = 16
MAX_ATTEMPTS = 5
LOAD_LIMIT_SECONDS = 600.0


class GraderPool:
    """Use it in a `with` block.

    One thread tends each process, so a busy event loop can neither delay a time limit nor trip one.
    """

    def __init__(self, reward: str, settings: Grading) -> None:
        check_reward(reward)
        self.timeouts = 0  # responses that got reward 0 for running away
        self.restarts = 0  # workers replaced, after a runaway or a death
        self._reward = reward
        self._limit_seconds = settings.timeout_seconds
        workers = settings.workers or min(MAX_DEFAULT_WORKERS, max(1, len(os.sched_getaffinity(0)) // 2))
        self._threads = [threading.Thread(target=self._tend, args=(slot,), daemon=True) for slot in range(workers)]
        self._loaded: list[Future[None]] = [Future() for _ in range(workers)]
        self._processes: dict[int, GraderProcess] = {}
        self._jobs: queue.SimpleQueue[tuple[Future[float | None], str, Problem] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        for loaded, thread in zip(self._loaded, self._threads, strict=True):
            loaded.set_running_or_notify_cancel()  # so that a cancelled `ready` cannot cancel it
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.kill()
        for _thread in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    async def ready(self) -> None:
        """Waits for the workers to load the reward. Raises InputError if they cannot."""
        for loaded in self._loaded:
            await asyncio.wrap_future(loaded)

    async def grade(self, texts: list[str], problem: Problem) -> list[float]:
        grades = [asyncio.wrap_future(self.submit(text, problem)) for text in texts]
        return [reward or 0.0 for reward in await asyncio.gather(*grades)]

    def submit(self, text: str, problem: Problem) -> Future[float | None]:
        """The result is None for a runaway."""
        future: Future[float | None] = Future()
        with self._lock:
            self._refuse_if_closed()
            self._jobs.put((future, text, problem))
        return future

    def _tend(self, slot: int) -> None:
        try:
            self._attempt(slot, None)
            self._loaded[slot].set_result(None)
        except Exception as error:
            self._loaded[slot].set_exception(error)
        while job := self._jobs.get():
            future, text, problem = job
            if self._closed:
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    self._loaded[slot].result()
                    future.set_result(self._attempt(slot, (text, problem)))
                except Exception as error:
                    future.set_exception(error)
        self._discard(slot)

    def _attempt(self, slot: int, request: tuple[str, Problem] | None) -> float | None:
        """Makes sure that the slot has a worker, and has it grade the request, if there is one."""
        for _ in range(MAX_ATTEMPTS):
            try:
                process = self._processes.get(slot) or self._start(slot)
                return process.ask(request, self._limit_seconds) if request else None
            except (TimeoutError, WorkerLost) as fault:
                status = self._discard(slot)
                with self._lock:
                    self._refuse_if_closed()
                    self.restarts += 1
                    if isinstance(fault, TimeoutError):
                        self.timeouts += 1
                        return None
        where = f"on problem {request[1].id}" if request else "while loading"
        raise RunError(f"reward {self._reward}: its worker died {MAX_ATTEMPTS} times {where} (exit status {status})")

    def _start(self, slot: int) -> GraderProcess:
        with self._lock:
            self._refuse_if_closed()
            process = self._processes[slot] = GraderProcess()
        try:
            process.ask((self._reward, sys.path), LOAD_LIMIT_SECONDS)
        except TimeoutError:
            self._discard(slot)
            raise RunError(f"reward {self._reward} did not load within {LOAD_LIMIT_SECONDS:.0f} s") from None
        return process

    def _discard(self, slot: int) -> int | None:
        with self._lock:
            process = self._processes.pop(slot, None)
        return process.close() if process else None

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise RunError("the grader pool is closed")
