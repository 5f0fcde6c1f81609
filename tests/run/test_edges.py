"""Every recipe either runs or is refused at load, down to the edges of a smoke run. And format 1 still resumes."""

import math
import random
import shutil
from pathlib import Path

import pytest

import flowbal
from tests.support import tiny
from tests.support.runs import metrics

FORMAT_1 = Path(__file__).parent / "format-1"
EDGES = {
    "method.name": ["flowbalance", "grpo", "rlsd", "opsd", "flowrl"],
    "steps": [1, 2],
    "deterministic": ["true", "false"],
    "model.lora": ["null", "{rank: 1, targets: [v_proj]}"],
    "model.dtype": ["float32", "bfloat16"],
    "data.train.max_problems": [1, 3],
    "hindsight": ["{max_prompt_tokens: 1}", "{context: answer}", "{context: solution}", "{}"],
    "rollout.prompts_per_step": [1, 2, 3],
    "rollout.responses_per_prompt": [1, 2],
    "rollout.max_response_tokens": [1, 2],
    "rollout.max_staleness": [0, 5],
    "rollout.max_sequences": [1, 256],
    "rollout.workers": [1, 1, 2],
    "learner.workers": [1, 2],
    "learner.zero_stage": [1, 2, 3],
    "learner.updates_per_step": [1, 1, 2],
    "learner.micro_batch_tokens": [1, "null"],
    "learner.recompute_layers": [0, 99],
    "learner.recompute_old": ["true", "false"],
    "learner.warmup_steps": [0, 10],
    "eval": [
        "{every: 0}",
        "{every: 7, data: []}",
        "{every: 7, temperature: 0, top_k: 999, data: [{source: sums, max_problems: 1}]}",
    ],
    "checkpoint.every": [0, 7],
    "cluster.placement": ["shared", "separate"],
    "cluster.sync_bucket_megabytes": [1e-6, 256],
}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 12))])
def test_a_recipe_runs_or_is_refused_at_load(tiny_model, tmp_path, seed):
    chance = random.Random(seed)
    overrides = [f"{key}={chance.choice(values)}" for key, values in EDGES.items()]
    try:
        recipe = tiny.recipe(tiny_model, tmp_path, *overrides, "cluster.max_restarts=0")
    except flowbal.InputError as refusal:
        assert "learner.updates_per_step (2) is more than rollout.prompts_per_step (1)" in str(refusal)
        return
    rows = [row for row in metrics(flowbal.train(recipe)) if row["step"]]
    assert len(rows) == recipe.steps
    assert all(math.isfinite(row[key]) for row in rows for key in ("loss", "grad_norm", "mismatch/logprob_abs"))
    assert any((tmp_path / "model").glob("*.safetensors"))


def test_a_run_of_format_1_resumes(tmp_path):
    """The fixture stopped after step 2 of 3, with a teacher and stale groups. `unbroken.jsonl` went on to the end."""
    copy = shutil.copytree(FORMAT_1, tmp_path / "copy")
    (copy / "unbroken.jsonl").rename(copy / "metrics.jsonl")
    moved = [f"output_dir={copy / 'run'}", f"model.name={copy / 'model'}", "learner.workers=2"]
    resumed = metrics(flowbal.train(copy / "run" / "recipe.yaml", *moved))
    for row, expected in zip(resumed, metrics(copy), strict=True):
        for key in ("reward/mean", "response/tokens", "loss", "grad_norm", "hindsight/gain"):
            assert row[key] == pytest.approx(expected[key], rel=1e-3)
