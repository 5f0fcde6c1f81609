"""The parent's handle on one grader process."""

import contextlib
import os
import signal
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

import flowbal

TICK_SECONDS = 0.05
STDERR = 2


class WorkerLost(Exception):
    """The process died, and not by our hand."""


class GraderProcess:
    """Start it from a thread that outlives it: Linux kills it when that thread ends."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        python_path = [str(Path(flowbal.__file__).parents[1]), os.environ.get("PYTHONPATH")]
        with theirs:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-u", "-m", "flowbal.tasks.grading.worker", str(theirs.fileno())],
                # A fixed hash seed makes a replacement grade exactly as its predecessor would have.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, python_path)), "PYTHONHASHSEED": "0"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=STDERR,  # a reward function's print() must not land among a command's results
                start_new_session=True,  # Ctrl-C is the parent's business
            )

    def ask(self, request: object, limit_seconds: float) -> Any:
        """Returns the reply, or raises it if it is an exception. Raises TimeoutError at the limit."""
        try:
            self._connection.send(request)
            reply = self._connection.recv() if self._wait(limit_seconds) else TimeoutError()
        except (EOFError, OSError, psutil.NoSuchProcess) as error:
            raise WorkerLost from error
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _wait(self, limit_seconds: float) -> bool:
        """Charges the time that the process computes or sleeps, but not what it queues for a core.

        A busy machine therefore slows grading down without changing a reward.
        """
        tick = min(TICK_SECONDS, limit_seconds)
        spent, cpu_before = 0.0, None
        while not self._connection.poll(tick):
            status = self._process.status()
            if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED):  # lost, though the pipe is still open
                raise EOFError
            cpu = sum(self._process.cpu_times()[:2])
            if status != psutil.STATUS_RUNNING or cpu_before is None:
                spent += tick
            else:
                spent += min(tick, cpu - cpu_before)
            cpu_before = cpu
            if spent >= limit_seconds:
                return self._connection.poll()
        return True

    def kill(self) -> None:
        """Ends it, with whatever the reward function has started. Safe from any thread."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> int:
        """Returns the exit status."""
        self.kill()
        self._connection.close()
        return self._process.wait()
