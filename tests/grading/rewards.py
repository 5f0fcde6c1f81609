"""Reward functions that misbehave on request. The response says how, and the question names a file to signal with."""

import os
import sys
import time
from pathlib import Path

import numpy as np


def obedient(response, problem):
    print("noise on standard output")
    signal_file = Path(problem.problem)
    if response == "spin":
        signal_file.write_text(str(os.getpid()))
        return 9**9**9**9  # never returns to the interpreter
    if response == "sleep":
        time.sleep(600)
    if response == "stall once" and not signal_file.exists():
        signal_file.write_text(str(os.getpid()))
        time.sleep(600)
    if response == "die":
        os._exit(3)
    if response == "exit":
        sys.exit(0)
    if response == "raise":
        raise KeyError("a bug")
    return {"nan": float("nan"), "none": None, "text": "1", "numpy": np.float32(0.25), "bool": True}.get(response, 0.5)
