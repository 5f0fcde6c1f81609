"""`flowbal plan`, and the refusal that `train` shares with it."""

import os
import subprocess
import sys

import pytest

from flowbal.cli import main
from flowbal.errors import InputError
from flowbal.learner.memory import choose_budget
from flowbal.recipe.loader import load_recipe, shipped_recipes
from flowbal.recipe.schema import Learner
from flowbal.run.plan import SHAPES, check_fit, plan

PAPER = [name for name in shipped_recipes() if name.startswith("qwen3-")]
EIGHT_B = "qwen3-8b/flowbalance"


@pytest.fixture(autouse=True)
def no_local_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_passes(name, capsys):
    assert main(["plan", name]) == 0
    printed = capsys.readouterr().out
    assert "KV cache holds" in printed
    assert ("s a step" in printed) == (load_recipe(name).method.name != "for")


@pytest.mark.parametrize("gpus", [8, 32])
@pytest.mark.parametrize("name", PAPER)
def test_the_papers_recipes_fit_80_gb_at_their_longest(name, gpus):
    split = f"rollout.workers={gpus // 2}", f"learner.workers={gpus // 2}"
    estimate = plan(name, *split, "eval.max_response_tokens=38912", gpus=gpus, gpu_memory=80).estimate
    limits = estimate.limits
    assert (limits.response_tokens, limits.hindsight_tokens + 8192, limits.sampler_tokens) == (8192, 18432, 40960)
    assert estimate.problems == []
    assert max(sum(estimate.learner.values()), sum(estimate.sampler.values())) < 80e9


def test_it_imports_neither_torch_nor_ray_and_writes_nothing(tmp_path):
    script = f"import sys, flowbal; print(flowbal.plan('{EIGHT_B}')); assert not {{'torch', 'ray'}} & set(sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    for line in ("engine: vllm", "GPU 3: sampler 3", "GPU 4: learner 0", "256 prompts x 8 = 2,048 responses"):
        assert line in output.stdout
    assert not list(tmp_path.iterdir())


def test_shared_tensor_parallel_samplers_are_shown_on_their_learners_gpus():
    text = str(plan(EIGHT_B, "rollout.tensor_parallel=2", "learner.workers=8", gpus=8))
    assert "GPU 2: sampler 1, learner 2\n  GPU 3: sampler 1, learner 3" in text


@pytest.mark.parametrize(
    ("overrides", "cluster", "complaint"),
    [
        (["learner.zero_stage=1"], {}, "a learner needs"),
        (["learner.recompute_layers=0"], {}, "a learner needs"),
        ([], {"gpus": 1}, "asks for 4 GPUs and there are 1"),
        ([], {"gpu_memory": 40}, "a learner needs"),
        (["rollout.gpu_memory_share=0.25"], {}, "KV cache holds"),
        (["rollout.tensor_parallel=4"], {"gpus": 32, "gpus_per_node": 2}, "hold only 0 samplers"),
    ],
)
def test_a_recipe_that_does_not_fit_is_told_changes_that_do(overrides, cluster, complaint, capsys):
    cluster = {"gpus": 8} | cluster
    options = [f"--{key.replace('_', '-')}={value}" for key, value in cluster.items()]
    assert main(["plan", EIGHT_B, *overrides, *options]) == 2
    first, *remedies = capsys.readouterr().err.splitlines()
    assert complaint in first
    assert remedies
    for remedy in remedies:
        assert main(["plan", EIGHT_B, *overrides, *remedy.split(), *options]) == 0


@pytest.mark.parametrize(
    "arguments",
    [["--gpus=0"], ["--gpu-memory=nan"], ["eval.max_response_tokens=40960"], ["cluster.device=cpu", "--gpus=8"]],
)
def test_bad_input_exits_with_2(arguments, capsys):
    assert main(["plan", EIGHT_B, *arguments]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_the_best_split_takes_the_time_that_it_says():
    found = plan("qwen3-8b/fast", gpus=32)
    split, seconds = found.best_split()
    assert plan("qwen3-8b/fast", *split, gpus=32).estimate.step_seconds == seconds < found.estimate.step_seconds / 2


def test_this_machines_gpus_are_the_default(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "echo 'NVIDIA H200, 143771'\n" * 8)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    estimate = plan(EIGHT_B).estimate
    assert (estimate.hardware.gpus, estimate.hardware.chip.memory, estimate.layout.shared) == (4, 143771 << 20, True)


def test_a_run_is_refused_only_when_it_is_far_from_fitting():
    close = plan(EIGHT_B, gpu_memory=56).estimate
    assert close.problems
    check_fit(close.recipe, close.shape, close.limits, close.layout, 56e9)
    with pytest.raises(InputError, match=r"offload_optimizer=true"):
        check_fit(close.recipe, close.shape, close.limits, close.layout, 40e9)


def test_the_table_has_the_sizes_in_the_models_names():
    assert [round(shape.parameters, -7) / 1e9 for shape in SHAPES.values()] == [1.72, 4.02, 8.19, 8.03, 13.02, 0.13]


def test_ppo_counts_its_reference_even_without_a_kl_term():
    ppo = "method={name: ppo, kl_coef: 0}", "model.lora=null"
    assert plan("smollm2-135m/for_blocksworld", *ppo).estimate.learner["frozen views"] > 2e8


def test_recomputation_is_chosen_well_when_layers_also_keep_gathered_weights():
    def peak(tokens, recompute_layers):
        return 10e9 + (36 - recompute_layers) * (tokens * 2e5 + 4e8)

    assert choose_budget(Learner(), 36, 10000, "cuda", 35e9, peak).recompute_layers == 26


def test_a_missing_file_draws_a_warning(capsys):
    assert main(["plan", "quickstart", "reward=nowhere.py:score"]) == 0
    assert "reward: no such file: nowhere.py" in capsys.readouterr().err
