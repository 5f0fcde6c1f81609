"""Faults and stop signals, as they concern a whole run."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from flowbal.errors import Fault, RunError

log = logging.getLogger(__name__)

ECHO_SECONDS = 1


class Stopped(Exception):
    """SIGTERM or Ctrl-C asked the run to end."""


class Watch:
    def __init__(self, max_restarts: int) -> None:
        self.max_restarts = max_restarts
        self.stop: Future[None] = Future()
        self.faults: list[Fault] = []  # since the last progress
        self.total_faults = 0
        self.furthest = -1
        self.stopped_at = 0.0

    def progress(self, reached: int) -> None:
        if reached > self.furthest:
            self.furthest, self.faults = reached, []

    def report(self, fault: Fault) -> None:
        """Returns if the run should try again."""
        self.faults.append(fault)
        self.total_faults += 1
        if len(self.faults) > self.max_restarts:
            raise RunError(f"{self.faults[0]}\nThat was the first of {len(self.faults)} faults in a row; giving up.")
        log.warning("%s; recovering", str(fault).splitlines()[0])

    def supervise(self, attempt: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs `attempt` again after each fault. A signal sets `stop`; a second Ctrl-C does not wait."""
        while True:
            try:
                return self._run(attempt())
            except Fault as fault:
                if self.stop.done():
                    raise KeyboardInterrupt("stopped; the same command continues from the last save") from None
                self.report(fault)
            except Stopped as stop:
                raise KeyboardInterrupt(str(stop) or "stopped; the same command continues") from None

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        # A thread of its own, since the caller may be a notebook with an event loop running.
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda _, context: log.debug("%s", context))  # a fault's echoes in other tasks
        task = loop.create_task(coroutine)

        async def main() -> None:
            await task

        def work() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(main())

        def on_signal(number: int, _: Any) -> None:
            # One request often arrives twice, through a wrapper and through the process group.
            if not self.stop.done():
                self.stopped_at = time.monotonic()
                self.stop.set_result(None)
            elif number == signal.SIGINT and time.monotonic() - self.stopped_at > ECHO_SECONDS:
                loop.call_soon_threadsafe(task.cancel)

        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, on_signal) for number in signals}
        try:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(work).result()
        except asyncio.CancelledError:
            raise KeyboardInterrupt("stopped without saving") from None
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
