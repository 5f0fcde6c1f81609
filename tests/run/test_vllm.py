"""Whole runs through real vLLM."""

from pathlib import Path

import pytest

import flowbal
from tests.support import tiny
from tests.support.runs import Launch, metrics

SABOTEUR = f"{Path(tiny.__file__).with_name('saboteur.py')}:Saboteur"


def assert_in_step(folder, steps, tolerance=1e-3):
    rows = metrics(folder)
    assert [row["step"] for row in rows] == list(range(1, steps + 1))
    assert all(row["mismatch/logprob_abs"] < tolerance and row["grad_norm"] > 0 for row in rows)


@pytest.mark.parametrize("in_step_too", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_broadcast_from_two_ranks_survives_a_sampler_killed_in_mid_sync(tiny_models, tmp_path, in_step_too):
    folder = tmp_path / "run"
    method = f"method={{name: {SABOTEUR}, options: {{folder: {folder}, plan: {{step4: kill_sampler_in_sync}}}}}}"
    layout = ["learner={workers: 2, zero_stage: 3}", "cluster={placement: separate, sync_bucket_megabytes: 0.02}"]
    rollout = "rollout={engine: vllm, max_response_tokens: 150}"
    with Launch(
        tiny.recipe(tiny_models["llama"], folder, method, rollout, *layout, "steps=5", "checkpoint.every=0")
    ) as launch:
        launch.after_steps(1)
        if in_step_too:
            launch.process("sampler").kill()
        launch.until(lambda: launch.step == 5)
        launch.descendants()
        assert launch.finish() == 0, launch.output
    assert_in_step(folder, 5)
    assert metrics(folder)[-1]["faults/workers"] == 1 + in_step_too
    assert (folder / "logs" / "learner-0.log").read_text().count("is process") == 1


def test_lora_with_two_ranks(tiny_model, tmp_path):
    overrides = ["rollout.engine=vllm", "model.lora.rank=4", "learner={workers: 2, lr: 0.02}", "deterministic=false"]
    assert_in_step(flowbal.train(tiny.recipe(tiny_model, tmp_path, *overrides, "cluster.max_restarts=0")), 3)


@pytest.mark.long
@pytest.mark.parametrize(("placement", "two"), [("shared", "workers"), ("separate", "tensor_parallel")])
def test_two_replicas_or_two_parts(tiny_model, tmp_path, placement, two):
    overrides = [f"rollout={{engine: vllm, {two}: 2}}", "deterministic=false", f"cluster.placement={placement}"]
    overrides.append("cluster.max_restarts=0")
    assert_in_step(flowbal.train(tiny.recipe(tiny_model, tmp_path, *overrides)), 3)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(["cluster.placement=shared"], marks=pytest.mark.gpu, id="ipc"),
        pytest.param(["cluster.placement=shared", "model.lora.rank=8"], marks=pytest.mark.gpu, id="lora"),
        pytest.param(["cluster.placement=separate"], marks=pytest.mark.gpu(count=2), id="nccl"),
        pytest.param(
            ["cluster.placement=shared", "rollout.tensor_parallel=2", "learner={workers: 2, zero_stage: 3}"],
            marks=pytest.mark.gpu(count=2),
            id="tensor-parallel",
        ),
    ],
)
def test_on_gpus(tiny_model, tmp_path, layout):
    overrides = ["cluster.device=cuda", "model.dtype=bfloat16", "deterministic=false", *layout]
    assert_in_step(flowbal.train(tiny.recipe(tiny_model, tmp_path, *overrides)), 3, tolerance=0.03)
