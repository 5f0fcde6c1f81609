"""What the benchmarks share: models, the standard workload, and the machine's description."""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

from flowbal.records import Group, Problem, Response
from flowbal.run.placement import KEEP_FREED_MEMORY

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3 = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
RANDOM_SHAPES = {  # layers, hidden, MLP, heads, tied head, the rest
    "tiny": (2, 64, 96, 4, True, {"vocab_size": 2048}),
    "1.7b": (28, 2048, 6144, 16, True, QWEN3),
    "8b": (36, 4096, 12288, 32, False, QWEN3),
}
PROMPT_TOKENS, MAX_RESPONSE_TOKENS, RESPONSES = 150, 8192, 8
MAX_STOP_IDS = 128  # the most that vLLM takes
KINDS = {"wrong": 0.23, "mixed": 0.39, "right": 0.38}  # the shares of groups in the standard workload


def get_model(name, stop_share=0.0):
    """A hub id, or random weights in one of RANDOM_SHAPES, of whose tokens `stop_share` end a response."""
    if name not in RANDOM_SHAPES:
        return name
    folder = Path(tempfile.gettempdir()) / f"flowbal-random-{name}"
    layers, hidden, mlp, heads, tied, rest = RANDOM_SHAPES[name]
    if not (folder / "generation_config.json").exists():
        import torch

        from tests.support.tiny import make_model

        sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
        make_model(
            folder, "qwen3", tied, spread=0.005, dtype=torch.bfloat16, num_attention_heads=heads, **sizes, **rest
        )
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"attention_dropout": 0}))
    stop_ids = list(range(1, 1 + min(MAX_STOP_IDS, max(1, round(stop_share * rest["vocab_size"])))))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    return str(folder)


class Workload:
    """Groups of 8 of Qwen3-8B's recorded responses to one problem, at a quarter of their length.

    `path` has JSON lines with `model`, and for each problem the lists `tokens` and `correct`.
    """

    def __init__(self, path, seed=0):
        rows = map(json.loads, Path(path).read_text().splitlines())
        self.rows, self.random = [row for row in rows if "8B" in row["model"]], np.random.default_rng(seed)

    def draw(self, kind=None):
        """A group's lengths and rewards. A response that hits the limit is wrong."""
        while True:
            row = self.rows[self.random.integers(len(self.rows))]
            picks = self.random.choice(len(row["tokens"]), RESPONSES, replace=False)
            lengths = np.minimum(np.array(row["tokens"])[picks] // 4, MAX_RESPONSE_TOKENS)
            rewards = np.array(row["correct"], bool)[picks] & (lengths < MAX_RESPONSE_TOKENS)
            if kind in (None, "right" if rewards.all() else "mixed" if rewards.any() else "wrong"):
                return lengths.tolist(), rewards.astype(float).tolist()

    def groups(self, count, shrink, vocabulary, all_mixed=False):
        """With random tokens. Each kind of group has its standard share, however few groups there are."""
        places = np.searchsorted(np.cumsum(list(KINDS.values())), (np.arange(count) + 0.5) / count)
        groups = []
        for index, place in enumerate(places):
            lengths, rewards = self.draw("mixed" if all_mixed else list(KINDS)[place])
            prompt, *tokens = (
                self.random.integers(0, vocabulary, max(2, round(n / shrink)), np.int32)
                for n in (PROMPT_TOKENS, *lengths)
            )
            donors = [i for i, reward in enumerate(rewards) if reward][:2]
            group = Group(index, Problem("", "", ""), prompt, [], [np.concatenate([prompt, tokens[i]]) for i in donors])
            for i, (own, reward) in enumerate(zip(tokens, rewards, strict=True)):
                context = next((number for number, donor in enumerate(donors) if donor != i), None)
                group.responses.append(
                    Response(own, np.zeros(len(own), np.float32), 0 * own, True, "", reward, context)
                )
            groups.append(group)
        return groups


def use_workers_allocator(device):
    """Starts this command again with the settings that a run gives its workers."""
    if not KEEP_FREED_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_FREED_MEMORY | {"DS_ACCELERATOR": device})


def hardware(device="cpu"):
    if device == "cuda":
        import torch

        return torch.cuda.get_device_name()
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else 'an unnamed CPU'}"
