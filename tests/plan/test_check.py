"""`flowbal check`, as users start it."""

import re
import subprocess
import sys

import pytest

from flowbal.recipe.loader import dump_recipe
from tests.support import tiny

STAGES = ["start-up", "update", "weight sync", "log-probs", "longest sequence", "save and resume"]


def check(model, folder, *overrides):
    (folder / "recipe.yaml").write_text(dump_recipe(tiny.recipe(model, folder / "runs" / "mine", *overrides)))
    command = [sys.executable, "-m", "flowbal", "check", str(folder / "recipe.yaml")]
    return subprocess.run(command, capture_output=True, text=True, timeout=400)


@pytest.mark.parametrize(
    "overrides",
    [
        ["cluster.placement=separate"],
        pytest.param(["model.lora.rank=4", "learner.zero_stage=3", "method.name=opsd"], marks=pytest.mark.long),
    ],
)
def test_every_stage_passes_and_an_existing_run_is_left_alone(tiny_model, tmp_path, overrides):
    (run := tmp_path / "runs" / "mine").mkdir(parents=True)
    (run / "metrics.jsonl").write_text("{}\n")
    result = check(tiny_model, tmp_path, *overrides)
    print(result.stderr)
    assert result.returncode == 0
    assert re.findall(r"^ok  (.+?):", result.stderr, re.MULTILINE) == STAGES
    assert sorted(run.parent.rglob("*")) == [run, run / "metrics.jsonl"]


def test_a_failure_names_its_stage(tiny_model, tmp_path):
    result = check(tiny_model, tmp_path, "cluster={device: cuda, schedule_timeout_seconds: 1}", "learner.workers=64")
    assert result.returncode == 1
    assert "the check failed at start-up" in result.stderr
    assert "Traceback" not in result.stderr
