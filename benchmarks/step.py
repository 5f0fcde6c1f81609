"""A whole GRPO step, beside TRL's GRPOTrainer: the same model, prompts, sampling and reward, and no group skipped.

    python -m benchmarks.step --tokens 64 256
    python -m benchmarks.step --tokens 64 --peers all
    python -m benchmarks.step --model tiny --tokens 32 --peers vllm --fast --set rollout.engine=vllm
    python -m benchmarks.step --device cuda --model 1.7b --prompts 16 --tokens 8192 --peers vllm --fast

Each side runs in turn in processes of its own. Memory is the peak of their private pages, plus the most
that any of them has of shared ones.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import RESPONSES, SMALL_MODEL, get_model, hardware
from flowbal.recipe.loader import dump_recipe, load_recipe
from flowbal.run.placement import KEEP_FREED_MEMORY, QUIET
from tests.support import rewards

WARM_UP_STEPS = 1
FAST = ["rollout.max_staleness=1", "method.skip_equal_rewards=true"]
CPU_PLUGIN = {"VLLM_TORCHCPU": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
PEERS = {  # all in bfloat16, and without recomputation unless they say so
    "sdpa-32": {"attention": "sdpa", "per_device_train_batch_size": 32},
    "sdpa-8": {"attention": "sdpa", "per_device_train_batch_size": 8},
    "eager-32": {"attention": "eager", "per_device_train_batch_size": 32},
    "eager-8": {"attention": "eager", "per_device_train_batch_size": 8},
    "eager-4": {"attention": "eager", "per_device_train_batch_size": 4},
    "eager-8-compiled": {"attention": "eager", "per_device_train_batch_size": 8, "torch_compile": True},
    "vllm": {
        "attention": "sdpa",
        "per_device_train_batch_size": 2,
        "gradient_checkpointing": True,
        "use_vllm": True,
        "vllm_enable_sleep_mode": True,
        "vllm_gpu_memory_utilization": 0.6,
    },
}


def questions(count):
    return [
        f"A baker has {17 + 3 * i} trays of {5 + i % 7} rolls and sells {11 + i} rolls. How many rolls are left? "
        "Explain each step."
        for i in range(count)
    ]


def measure(command, folder, environment):
    """Runs one side. Returns its steps' seconds and tokens, its peak memory, and when its first step ended."""
    with (folder / "log").open("w") as log:
        process = psutil.Popen([sys.executable, *command], env=os.environ | environment, stdout=log, stderr=log)
    start, peak, first, path = time.perf_counter(), 0, None, folder / "run" / "metrics.jsonl"
    while process.poll() is None:
        with suppress(psutil.Error):
            sizes = [own.memory_info() for own in [process, *process.children(recursive=True)]]
            peak = max(peak, sum(size.rss - size.shared for size in sizes) + max(size.shared for size in sizes))
        if first is None and path.exists() and path.stat().st_size:
            first = time.perf_counter() - start
        time.sleep(1)
    if process.returncode:
        raise SystemExit((folder / "log").read_text()[-3000:])
    rows = [json.loads(line) for line in path.read_text().splitlines()][WARM_UP_STEPS:]
    return {
        "seconds": statistics.median(row["time/step"] for row in rows),
        "tokens": statistics.mean(row["response/tokens"] for row in rows),
        "gigabytes": peak / 1e9,
        "first": first or time.perf_counter() - start,
    }


def ours(arguments, model, tokens, overrides):
    with tempfile.TemporaryDirectory() as name:
        folder, steps = Path(name), WARM_UP_STEPS + arguments.steps
        rows = (json.dumps({"problem": text, "answer": "0"}) for text in questions(steps * arguments.prompts))
        (folder / "data.jsonl").write_text("\n".join(rows))
        settings = {
            "steps": steps,
            "output_dir": folder / "run",
            "model": {"name": model, "dtype": "bfloat16"},
            "data": {"train": {"source": folder / "data.jsonl", "instruction": ""}},
            "reward": f"{rewards.__file__}:coin",
            "method": {"name": "grpo", "skip_equal_rewards": False},
            "rollout": {"prompts_per_step": arguments.prompts, "max_response_tokens": tokens},
            "learner": {"zero_stage": 1},
            "checkpoint": {"every": 0},
            "cluster": {"device": arguments.device},
        }
        (folder / "recipe.yaml").write_text(dump_recipe(load_recipe(settings, overrides)))
        return measure(["-m", "flowbal", "train", str(folder / "recipe.yaml")], folder, {})


def peer(arguments, model, tokens, name):
    with tempfile.TemporaryDirectory() as folder:
        steps = WARM_UP_STEPS + arguments.steps
        job = {"model": model, "folder": f"{folder}/run", "device": arguments.device, "tokens": tokens, "steps": steps}
        job |= {"questions": questions(steps * arguments.prompts), "responses": arguments.prompts * RESPONSES}
        command = ["-m", "benchmarks.trl_peer", json.dumps(job | PEERS[name])]
        plugin = CPU_PLUGIN if name == "vllm" and arguments.device == "cpu" else {}
        return measure(command, Path(folder), KEEP_FREED_MEMORY | QUIET | plugin)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--peers", nargs="*", default=["eager-8"], choices=[*PEERS, "all"])
    parser.add_argument("--set", nargs="*", default=[], metavar="key=value", help="overrides of our recipe")
    parser.add_argument("--fast", action="store_true", help="also run ours with the settings of the `fast` recipe")
    parser.add_argument("--skip-check", action="store_true")
    arguments = parser.parse_args()
    if not arguments.skip_check:
        subprocess.run([sys.executable, "-m", "benchmarks.trl_peer"], check=True, env=os.environ | QUIET)
    names = [name for name in PEERS if name != "vllm"] if "all" in arguments.peers else arguments.peers
    fast = FAST + (["rollout.kv_cache_dtype=fp8"] if arguments.device == "cuda" else [])
    print(f"{arguments.model}, {arguments.prompts} x {RESPONSES}, {hardware(arguments.device)}")
    print("limit  side                    s/step  tokens/step  peak GB  first step ends, s  its time over ours")
    for tokens in arguments.tokens:
        model = get_model(arguments.model, stop_share=4 / tokens)  # random weights then give long-tailed lengths
        sides = {"flowbal": lambda: ours(arguments, model, tokens, arguments.set)}  # noqa: B023
        if arguments.fast:
            sides["flowbal, fast"] = lambda: ours(arguments, model, tokens, arguments.set + fast)  # noqa: B023
        sides |= {f"TRL {name}": lambda name=name: peer(arguments, model, tokens, name) for name in names}  # noqa: B023
        results = []
        for side, run in sides.items():
            results.append(result := run())
            seconds, sampled, gigabytes, first = result.values()
            figures = f"{seconds:6.2f}  {sampled:11,.0f}  {gigabytes:7.1f}  {first:18.0f}"
            print(f"{tokens:5}  {side:22}  {figures}  {seconds / results[0]['seconds']:18.2f}", flush=True)


if __name__ == "__main__":
    main()
