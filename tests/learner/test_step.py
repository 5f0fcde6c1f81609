"""Which passes a step runs, and what they score."""

import pytest
import torch

from flowbal.model.files import find_model
from tests.learner.harness import make_groups, make_plain, make_recipe, read, relative_error, saved, take_step


def scores(learner, view):
    return {(index, i): v for index, work in learner.step.work.items() for i, v in getattr(work.scores, view).items()}


def copies(learner):
    return learner.setup.views.initial is not None, learner.setup.views.snapshot is not None


def test_hindsight_scores_equal_a_plain_pass_on_the_context_prompt(ranks, tiny_model):
    recipe, groups = make_recipe(tiny_model), make_groups(2)
    ranks[2].start(recipe)
    take_step(ranks[2], 1, make_groups(1))
    plain, _ = make_plain(recipe, "flowbalance", saved(ranks[2], "weights"))
    plain.score(groups)
    ranks[2].call("feed", 2, groups)
    hindsight = ranks[2].run(scores, "hindsight")
    # Mixed groups only, and not the lone success, which has no context.
    assert sorted(hindsight) == [(4, 0), (4, 1), (4, 2), (4, 3), (6, 0), (6, 2), (6, 3)]
    for key, values in hindsight.items():
        torch.testing.assert_close(values, plain.scored[key][2], atol=1e-5, rtol=0)


def test_a_groups_only_success_is_pushed_up(ranks, tiny_model):
    recipe, groups = make_recipe(tiny_model, "flowbalance", "learner.lr=1e-4"), make_groups(1, [[0, 0, 1, 0]] * 4)[:1]
    ranks[1].start(recipe)
    logprobs = []
    for _ in range(2):
        plain, _ = make_plain(recipe, "flowbalance", saved(ranks[1], "weights"))
        logprobs.append(plain.logprobs(plain.policy, groups[0].prompt, groups[0].responses[2]).sum().item())
        take_step(ranks[1], 1, groups)
    assert logprobs[1] > logprobs[0]


@pytest.mark.parametrize(
    ("form", "overrides", "expected"),
    [
        ("flowbalance", [], (True, False)),
        ("flowbalance", ["model.lora.rank=2"], (False, False)),
        ("flowbalance", ["method.teacher_refresh_steps=3"], (True, True)),
        ("grpo", [], (False, False)),
        ("rlsd", [], (False, True)),
    ],
)
def test_frozen_copies_are_kept_only_where_needed(ranks, tiny_model, form, overrides, expected):
    ranks[1].start(make_recipe(tiny_model, form, *overrides))
    assert ranks[1].run(copies) == expected


def test_a_step_without_passes_still_measures_the_mismatch(ranks, tiny_model):
    ranks[2].start(make_recipe(tiny_model, "grpo", "learner.zero_stage=3"))
    groups = make_groups(1, [[0, 0, 0, 0]] * 4)
    metrics = take_step(ranks[2], 1, groups)
    assert (metrics["loss"], metrics["grad_norm"], metrics["learner/trained_share"]) == (0, 0, 0)
    assert metrics["mismatch/logprob_abs"] > 0
    assert metrics["learner/flop"] < find_model(str(tiny_model)).shape.forward_flop(60)


def test_the_rate_warms_up_from_zero(ranks, tiny_model):
    ranks[1].start(make_recipe(tiny_model, "grpo", "learner={lr: 1e-3, warmup_steps: 2}"))
    assert [take_step(ranks[1], step, make_groups(step))["learner/lr"] for step in (1, 2, 3, 4)] == [
        0,
        5e-4,
        1e-3,
        1e-3,
    ]


@pytest.mark.parametrize("lora", [[], ["model.lora.rank=3"]], ids=["full", "lora"])
@pytest.mark.parametrize("stage", [2, 3])
def test_the_teacher_is_renewed_on_schedule(ranks, tiny_model, stage, lora):
    ranks[2].start(
        make_recipe(tiny_model, "rlsd", "method.teacher_refresh_steps=2", f"learner.zero_stage={stage}", *lora)
    )
    policies = [saved(ranks[2], "weights")]
    for step, source in ((1, 0), (2, 2), (3, 2)):
        take_step(ranks[2], step, make_groups(step))
        policies.append(saved(ranks[2], "weights"))
        assert relative_error(saved(ranks[2], "teacher"), policies[source]) == 0


@pytest.mark.parametrize(("before", "after"), [((2, 3), (1, 1)), ((1, 2), (2, 3)), ((2, 2), (1, 2)), ((1, 1), (2, 1))])
@pytest.mark.parametrize("form", ["flowbalance", "rlsd", "flowrl"])
def test_a_save_resumes_on_other_ranks_and_stages(ranks, tiny_model, tmp_path, form, before, after):
    """The reference and the teacher survive too (pitfall 20)."""
    options = ["learner.beta1=0.9", *(["method.teacher_refresh_steps=2"] if form == "rlsd" else [])]
    first, second = ranks[before[0]], ranks[after[0]]
    first.start(make_recipe(tiny_model, form, f"learner.zero_stage={before[1]}", *options))
    for step in (1, 2, 3):
        take_step(first, step, make_groups(step))
    first.call("save", tmp_path)
    second.start(make_recipe(tiny_model, form, f"learner.zero_stage={after[1]}", *options), tmp_path)
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        assert relative_error(saved(second, kind), read(tmp_path, kind)) == 0
    unbroken, resumed = (take_step(own, 4, make_groups(4)) for own in (first, second))
    assert resumed["loss"] == pytest.approx(unbroken["loss"], rel=1e-5)
    for kind in ("exp_avg", "weights"):
        assert relative_error(saved(second, kind), saved(first, kind)) < 1e-5
