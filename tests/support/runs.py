"""Starts `flowbal train` as users do, finds its processes, and reads what it leaves."""

import hashlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

from flowbal.recipe.loader import dump_recipe


def metrics(folder):
    path = Path(folder) / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def outcome(folder):
    """All that must repeat bit for bit: the last checkpoint's tensors, the model, and each step's figures."""
    checkpoint = max(Path(folder).glob("checkpoints/step-*"))
    files = sorted([*checkpoint.glob("*.safetensors"), *Path(folder).glob("model/*.safetensors")])
    keys = ("step", "reward/mean", "loss", "grad_norm", "eval/accuracy")
    digests = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    return digests, [[row.get(key) for key in keys] for row in metrics(folder)]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Launch:
    def __init__(self, recipe, *overrides, wrapper=(), environment=None):
        self.folder = Path(recipe.output_dir)
        file, self.log = self.folder.with_suffix(".yaml"), self.folder.with_suffix(".log")
        file.write_text(dump_recipe(recipe))
        command = [*wrapper, sys.executable, "-m", "flowbal", "train", str(file), *overrides]
        with self.log.open("w") as log:
            self.driver = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, env=environment)
        self.family = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.driver.kill()
        self.driver.wait()
        for process in filter(is_running, self.family):
            process.kill()

    @property
    def output(self):
        return self.log.read_text()

    @property
    def step(self):
        """The last that this launch has finished."""
        return int((re.findall(r"step (\d+)/\d+  reward", self.output) or [0])[-1])

    def until(self, condition, seconds=240, pause=0.03):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert self.driver.poll() is None, f"the run ended early:\n{self.output}"
            assert time.monotonic() < deadline, f"timed out:\n{self.output}"
            time.sleep(pause)
        return result

    def after_steps(self, count=1):
        before = self.output.count("  reward")
        self.until(lambda: self.output.count("  reward") >= before + count)
        self.descendants()

    def descendants(self):
        self.family |= set(psutil.Process(self.driver.pid).children(recursive=True))
        return list(filter(is_running, self.family))

    def process(self, role, number=0):
        """One of this launch's own processes, or None while there is none in that role."""
        if role == "driver":
            return psutil.Process(self.driver.pid)
        log = self.folder / "logs" / f"{role}-{number}.log"
        pids = re.findall(r"is process (\d+)", log.read_text())[-1:] if log.exists() else []
        for process in self.descendants():
            try:
                if str(process.pid) in pids or (role == "grader" and "grading.worker" in " ".join(process.cmdline())):
                    return process
            except psutil.Error:
                pass
        return None

    def finish(self, seconds=400):
        """Returns the exit status, once no process of the run is left."""
        status, deadline = self.driver.wait(seconds), time.monotonic() + 20
        while left := list(filter(is_running, self.family)):
            assert time.monotonic() < deadline, f"left behind: {[process.cmdline() for process in left]}"
            time.sleep(0.1)
        return status
