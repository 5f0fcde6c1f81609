"""A grader process: loads one reward function, then grades what its parent sends, one response at a time.

Each reply is a reward or an exception for the parent to raise. The first, None, says that loading is done.
"""

import contextlib
import ctypes
import math
import os
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from flowbal.errors import InputError, RunError
from flowbal.records import Problem
from flowbal.tasks.grading.rewards import BUILT_IN, RewardFunction, load_reward

PR_SET_PDEATHSIG = 1
BUILT_IN_MEMORY_BYTES = 1 << 30


def serve(parent: Connection) -> None:
    os.set_inheritable(parent.fileno(), False)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # delivered even to a process stuck inside C code
    reward, sys.path[:] = parent.recv()
    try:
        function = load_reward(reward)
    except InputError as error:
        parent.send(error)
        return
    if reward in BUILT_IN:  # a user's function may well need more, say for a reward model
        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (BUILT_IN_MEMORY_BYTES, BUILT_IN_MEMORY_BYTES))
    parent.send(None)
    while True:
        parent.send(_grade(reward, function, *parent.recv()))


def _grade(reward: str, function: RewardFunction, text: str, problem: Problem) -> float | Exception:
    try:
        value = function(text, problem)
        if not hasattr(value, "__float__") or not math.isfinite(value):
            return RunError(f"reward {reward} returned {value!r:.80} on problem {problem.id}, not a finite number")
        return float(value)
    except BaseException as error:  # sys.exit() too
        if isinstance(error, MemoryError) and reward in BUILT_IN:
            return TimeoutError()  # a runaway that met the memory limit first
        given = f"Problem: {problem.problem!r:.200}\nIts extra keys: {list(problem.extra)}\nResponse: {text!r:.200}"
        return RunError(f"reward {reward} failed on problem {problem.id}:\n{traceback.format_exc()}{given}")


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the parent is gone
        serve(Connection(int(sys.argv[1])))
