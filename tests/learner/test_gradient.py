"""The distributed gradient equals the plain implementation's (pitfalls 9 to 13)."""

import math

import pytest
import torch

from tests.learner.harness import (
    FORMS,
    gradient_error,
    make_groups,
    make_plain,
    make_recipe,
    relative_error,
    saved,
    take_step,
)
from tests.support.ranks import Ranks

LORA = "model.lora={rank: 3, alpha: 8}"


@pytest.mark.parametrize("tokens", [1, 45, 4096])
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("count", [1, 2])
def test_any_stage_ranks_and_micro_batch_size(ranks, tiny_model, count, stage, tokens):
    recipe = make_recipe(tiny_model, "flowbalance", f"learner={{zero_stage: {stage}, micro_batch_tokens: {tokens}}}")
    assert gradient_error(ranks[count], recipe, "flowbalance", waves=count + 1)[0] < 1e-5


@pytest.mark.parametrize("lora", [[], [LORA]], ids=["full", "lora"])
@pytest.mark.parametrize(("count", "stage"), [(1, 1), (2, 2), (2, 3)])
@pytest.mark.parametrize("form", FORMS)
def test_every_method(ranks, tiny_model, form, count, stage, lora):
    layout = f"learner={{zero_stage: {stage}, micro_batch_tokens: 50, recompute_layers: 1}}"
    error, metrics = gradient_error(ranks[count], make_recipe(tiny_model, form, layout, *lora), form, waves=2)
    assert error < 1e-5
    assert metrics["loss"] == pytest.approx(metrics["expected_loss"], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("family", ["qwen2", "llama"])
def test_other_families(ranks, tiny_models, family):
    assert (
        gradient_error(ranks[2], make_recipe(tiny_models[family], "flowrl", "learner.zero_stage=3"), "flowrl")[0] < 1e-5
    )


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_offloaded_optimizer(ranks, tiny_model, stage):
    recipe = make_recipe(
        tiny_model, "grpo", f"learner={{zero_stage: {stage}, offload_optimizer: true, micro_batch_tokens: 30}}"
    )
    assert gradient_error(ranks[2], recipe, "grpo")[0] < 1e-5


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("count", [1, 2])
def test_bfloat16_sums_every_micro_batch_once(ranks, tiny_model, count, stage):
    layout = f"learner={{zero_stage: {stage}, micro_batch_tokens: 20}}"
    assert (
        gradient_error(ranks[count], make_recipe(tiny_model, "grpo", layout, "model.dtype=bfloat16"), "grpo")[0] < 0.05
    )


@pytest.mark.parametrize("form", FORMS)
def test_two_updates_follow_plain_adamw_with_clipping(ranks, tiny_model, form):
    optimizer = "learner={updates_per_step: 2, beta1: 0.9, max_grad_norm: 0.01, lr: 1e-4, zero_stage: 3}"
    recipe, groups = make_recipe(tiny_model, form, optimizer), make_groups(1, own_context=form == "opsd")
    ranks[2].start(recipe)
    initial = saved(ranks[2], "weights")
    plain, trainable = make_plain(recipe, form, initial)
    metrics = take_step(ranks[2], 1, groups, waves=3)

    adam, norms = torch.optim.AdamW(trainable.values(), lr=1e-4, weight_decay=0.01), []
    plain.score(groups)
    for update in range(2):
        adam.zero_grad()
        plain.backward(groups[2 * update : 2 * update + 2], on_policy=update == 0)
        norms.append(torch.nn.utils.clip_grad_norm_(trainable.values(), 0.01).item())
        adam.step()
    assert metrics["grad_norm"] == pytest.approx(sum(norms) / 2, rel=1e-4)
    assert (
        relative_error(saved(ranks[2], "exp_avg"), {n: adam.state[w]["exp_avg"] for n, w in trainable.items()}) < 1e-4
    )
    moved = {name: weight - initial[name] for name, weight in saved(ranks[2], "weights").items()}
    assert relative_error(moved, {name: weight.data - initial[name] for name, weight in trainable.items()}) < 5e-3


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_rank_without_work_changes_nothing(ranks, tiny_model, stage):
    recipe, groups = (
        make_recipe(tiny_model, "opsd", f"learner.zero_stage={stage}", "method.kl_cap=null"),
        make_groups(1),
    )
    for group in groups:
        for i, response in enumerate(group.responses):
            response.context = 0 if (group.index, i) == (0, 1) else None
    gradients = []
    for count in (1, 2):
        ranks[count].start(recipe)
        take_step(ranks[count], 1, groups)
        gradients.append(saved(ranks[count], "exp_avg"))
    assert relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_small_updates_do_not_round_away_in_bfloat16(ranks, tiny_model, stage):
    moved = []
    for dtype in ("bfloat16", "float32"):
        learner = f"learner={{lr: 1e-6, beta1: 0.9, zero_stage: {stage}}}"
        ranks[1].start(make_recipe(tiny_model, "flowbalance", learner, f"model.dtype={dtype}"))
        initial = saved(ranks[1], "weights")
        for step in range(1, 11):
            take_step(ranks[1], step, make_groups(step))
        moved.append({name: weight - initial[name] for name, weight in saved(ranks[1], "weights").items()})
    assert relative_error(*moved) < 0.1


def poison(learner, factor):
    loss = type(learner.method).loss

    def scaled(scores, policy):
        result = loss(learner.method, scores, policy)
        return type(result)(result.total * factor, result.terms)

    learner.method.loss = scaled


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_non_finite_gradient_skips_the_update_and_leaves_no_trace(ranks, tiny_model, stage, dtype):
    recipe = make_recipe(tiny_model, "grpo", f"learner.zero_stage={stage}", f"model.dtype={dtype}")
    ranks[2].start(recipe)
    take_step(ranks[2], 2, make_groups(2))
    expected = saved(ranks[2], "weights")

    ranks[2].start(recipe)
    ranks[2].run(poison, math.inf)
    assert take_step(ranks[2], 1, make_groups(1))["learner/skipped_updates"] == 1
    ranks[2].run(poison, 1)
    assert take_step(ranks[2], 2, make_groups(2))["learner/skipped_updates"] == 0
    assert relative_error(saved(ranks[2], "weights"), expected) == 0


def count_graphs(learner):
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_compiled_blocks_give_the_same_gradient_and_serve_new_lengths(ranks, tiny_model):
    recipe = make_recipe(
        tiny_model, "grpo", "learner={compile: true, zero_stage: 3, micro_batch_tokens: 50, recompute_layers: 1}"
    )
    assert gradient_error(ranks[1], recipe, "grpo")[0] < 1e-5
    graphs = ranks[1].run(count_graphs)
    for step in (3, 4, 5):
        take_step(ranks[1], step, make_groups(step))
    assert 0 < graphs == ranks[1].run(count_graphs)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_on_a_gpu(tiny_model, stage, dtype, tolerance):
    gpu = Ranks(1, "cuda")
    try:
        recipe = make_recipe(tiny_model, "flowbalance", f"learner.zero_stage={stage}", f"model.dtype={dtype}")
        assert gradient_error(gpu, recipe, "flowbalance")[0] < tolerance
    finally:
        gpu.close()
