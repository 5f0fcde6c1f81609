"""What the driver and Ray cost: real runs whose samplers and learners answer at once.

    python -m benchmarks.driver LENGTHS.jsonl

The driver still schedules, grades, builds hindsight prompts, ships every token and writes the run's folder.
"""

import argparse
import json
import os
import statistics
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil

import flowbal
from benchmarks.common import Workload, hardware
from flowbal.model.files import find_model
from flowbal.records import Response
from flowbal.run import remote

SENTENCE = "Then we add the two terms and check that the result still holds for every case. "
SENTENCE_TOKENS = 17


class Sampler:
    def __init__(self, recipe, *_):
        self.workload, self.limit, self.version = Workload(os.environ["LENGTHS"]), recipe.rollout.max_response_tokens, 0

    async def sample(self, requests):
        responses = []
        for length, reward in zip(*self.workload.draw(), strict=True):
            blank = np.zeros(min(length, self.limit), np.int32)
            text = SENTENCE * (len(blank) // SENTENCE_TOKENS) + f"{len(responses)} \\boxed{{{int(reward)}}}"
            responses.append(Response(blank, blank.astype(np.float32), blank + self.version, True, text))
        return responses

    async def finish_update(self, version, adapter):
        self.version = version

    async def nothing(self, *_):
        pass

    start = pause = begin_update = receive = nothing


class Learner:
    def __init__(self, *_):
        pass

    def start(self, *_):
        return {"uses_hindsight": True, "own_context": False}

    def finish(self):
        return {"loss": 0.0, "learner/skipped_updates": 0}

    def send(self, action, *_):
        return [[]] * 64 if action == "describe" else True  # more buckets than an 8B model has

    def nothing(self, *_):
        pass

    host_store = feed = save = nothing


def with_qwens_positions(name):
    files = find_model(name)
    return replace(files, shape=replace(files.shape, positions=40960))


def run(*overrides):
    """Each step's seconds, and the driver's memory at each step."""
    with tempfile.TemporaryDirectory() as name:
        data, metrics, memory = Path(name) / "data.jsonl", Path(name) / "run" / "metrics.jsonl", {}
        data.write_text("".join(json.dumps({"problem": f"Question {i}?", "answer": "1"}) + "\n" for i in range(512)))
        settings = [
            f"output_dir={name}/run",
            f"data.train={data}",
            "reward=math",
            "eval.every=0",
            "deterministic=false",
        ]

        def watch():
            while Path(name).exists():
                if metrics.exists():
                    memory[metrics.read_bytes().count(b"\n")] = psutil.Process().memory_info().rss / 1e6
                time.sleep(0.5)

        threading.Thread(target=watch, daemon=True).start()
        stand_ins = {"learner": "benchmarks.driver:Learner", "sampler": "benchmarks.driver:Sampler"}
        with (
            patch.dict(remote.CLASSES, stand_ins),
            patch("flowbal.run.train.write_model"),
            patch("flowbal.run.inputs.find_model", with_qwens_positions),
        ):
            flowbal.train("quickstart", *settings, "cluster.placement=separate", "checkpoint.every=0", *overrides)
        return [json.loads(line)["time/step"] for line in metrics.read_text().splitlines()], memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lengths")
    os.environ |= {"LENGTHS": str(Path(parser.parse_args().lengths).resolve()), "PYTHONPATH": str(Path.cwd())}
    _, memory = run("steps=1000", "rollout.max_response_tokens=256", "rollout.max_staleness=1")
    marks = [min(memory, key=lambda step: abs(step - wanted)) for wanted in (100, 500, 950)]
    print("driver memory:", ", ".join(f"{memory[step]:.0f} MB at step {step}" for step in marks))
    seconds, _ = run("steps=6", "rollout={workers: 2, prompts_per_step: 256, max_response_tokens: 8192}")
    print(f"2,048 responses of up to 8,192 tokens: {statistics.median(seconds[1:]):.2f} s a step, on {hardware()}")


if __name__ == "__main__":
    main()
