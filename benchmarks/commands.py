"""Every command, from the shell and from Python, on a small input and on one ten times the usual size.

    python -m benchmarks.commands [NAME ...]

Inputs are made up on the spot, and the model is tiny, so that what shows is flowbal's own cost. Each figure is one run
in a new process. Python's leaves out the interpreter's start, but not the imports. Memory is its peak, without workers.
"""

import argparse
import csv
import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path
from random import Random

from benchmarks.common import get_model, hardware
from flowbal.evaluation.results import Attempt, Result, append_result
from tests.evaluation import folders
from tests.evaluation.test_diversity import Handler, sound_reply

WORDS = "find the least whole number such that each side of a triangle has sum and product equal".split()  # noqa: SIM905
TIMED = """import time
start = time.perf_counter()
import flowbal
flowbal.{}
print(time.perf_counter() - start, int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1e3)
"""
random = Random(0)


def prose(words):
    return " ".join(random.choices(WORDS, k=words))


def write_problems(name, count):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([["question", "answer"], *([f"{prose(90)} {i}?", i] for i in range(count))])


def tiny_settings():
    return [f"model.name={get_model('tiny', 0.05)}", "rollout.max_prompt_tokens=1024"]


def data(count):
    write_problems("a.csv", count)
    return "data a.csv", "load_problems('a.csv')"


def puzzles(count):
    rows = (" ".join(str(random.randint(1, 13)) for _ in range(4)) for _ in range(count))
    Path("a.csv").write_text("\n".join(["Puzzles", "1 1 4 6", *rows]))
    return "data a.csv", "load_problems('a.csv')"


def grade(count):
    answers = ((f"\\frac{{{i}}}{{7}}", f"{i + i % 2}/7" if i % 10 else f"\\sqrt{{{i}}}") for i in range(count))
    rows = ({"answer": gold, "response": f"{prose(800)} \\boxed{{{given}}}"} for gold, given in answers)
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "grade a.jsonl", "grade('a.jsonl')"


def plan(gpus):
    return f"plan qwen3-8b/grpo --gpus {gpus}", f"plan('qwen3-8b/grpo', gpus={gpus}).__str__()"


def train(problems):
    write_problems("a.csv", problems)
    settings = [*tiny_settings(), "data.train=a.csv", "steps=2", "eval.every=0"]
    return f"train quickstart {shlex.join(settings)}", f"train('quickstart', 'output_dir=b', *{settings})"


def check(_):
    return f"check quickstart {shlex.join(tiny_settings())}", f"check('quickstart', *{tiny_settings()})"


def evaluate(problems):
    write_problems("a.csv", problems)
    model, length = get_model("tiny", 0.05), "eval.max_response_tokens=16"
    return (
        f"eval {model} a.csv --seeds 0 {length}",
        f"evaluate({model!r}, ['a.csv'], seeds=[0], overrides=[{length!r}], output='b')",
    )


def export(_):
    command = [sys.executable, "-m", "flowbal", "train", "quickstart", "steps=1", "eval.every=0"]
    subprocess.run(command, check=True, capture_output=True)
    return "export runs/quickstart a", "export('runs/quickstart', 'b')"


def compare(runs):
    for run in range(runs):
        recipe = folders.recipe(f"seed={run % 5}", f"learner.lr={1 + run // 5}e-6", "steps=180")
        folder = folders.write_run(f"runs/{run}", recipe, [random.random() < 0.5 for _ in range(4)])
        for problem in range(500):
            result = Result(str(problem), str(problem), "1", 0, [Attempt("so " * 4000, random.random() < 0.5, 1, True)])
            append_result(folder / "benchmarks" / "step-000180" / "math500.jsonl", result)
    return "compare runs", "compare('runs')"


def diversity(problems):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.reply = [], sound_reply
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for problem in range(problems):
        attempts = [Attempt(prose(300), True, 1, True) for _ in range(16)]
        append_result("a.jsonl", Result(str(problem), str(problem), "1", 0, attempts))
    endpoint = f"http://127.0.0.1:{server.server_port}/v1"
    return (
        f"diversity a.jsonl --endpoint {endpoint} --model judge --cache a",
        f"diversity('a.jsonl', endpoint={endpoint!r}, model='judge', cache='b')",
    )


def diagnose(steps):
    return f"diagnose --steps {steps} --seeds 1", f"diagnose(steps={steps}, seeds=1)"


CASES = {  # what is counted, a small count, and ten times the usual one
    data: ("rows", 100, 170_000),
    puzzles: ("rows", 100, 13_620),
    grade: ("responses", 100, 20_480),
    plan: ("GPUs", 8, 320),
    train: ("problems", 100, 170_000),
    check: ("tiny model", 1),
    evaluate: ("problems", 30, 5_000),
    export: ("135M model", 1),
    compare: ("runs", 2, 150),
    diversity: ("problems", 3, 300),
    diagnose: ("steps", 30, 3_000),
}


def run(*arguments):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return time.perf_counter() - start, done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    names = parser.parse_args().names
    print(f"{hardware()}\n| Command | Input | Shell, s | Python, s | MB |")
    for case, (unit, *counts) in CASES.items():
        for count in counts if not names or case.__name__ in names else ():
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                command, call = case(count)
                shell, _ = run("-m", "flowbal", *shlex.split(command))
                _, printed = run("-c", TIMED.format(call))
                python, megabytes = map(float, printed.split()[-2:])
                name = command.split()[0]
                print(f"| `{name}` | {count:,} {unit} | {shell:.1f} | {python:.1f} | {megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
