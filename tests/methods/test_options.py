"""Each option does what its documentation says."""

import math

import pytest
import torch

from flowbal.methods import Outcome, Policy, Scores, advantages
from tests.methods.support import METHODS, RELEASED, Example, learn, make_method, random_example


def plain_flowbalance(example, eta_a=15, beta_g=1, tau=1, rho=1, gain_clip=4, sign_gate=True, **choices):
    """The documented equations, for a group that is one cell."""
    prior = example.old if "prior" in choices else example.reference
    a = torch.tensor(example.rewards if "signal" in choices else advantages(example.rewards), dtype=torch.float64)
    g = torch.stack(
        [(h - p).clamp(-gain_clip, gain_clip).mean() for h, p in zip(example.hindsight, prior, strict=True)]
    )
    e = eta_a * a + beta_g * g * (a.sign() if sign_gate else 1)
    old, policy = (
        torch.stack([(v - p).sum() / len(v) ** rho for v, p in zip(view, prior, strict=True)])
        for view in (example.old, example.policy)
    )
    return (tau * ((e / tau - old).mean() + policy) - e).square().mean().item()


@pytest.mark.parametrize(
    "options",
    [
        {"eta_a": 3, "beta_g": 2, "tau": 0.5, "rho": 0.5},
        {"gain_clip": 0.25},
        {"sign_gate": False},
        {"prior": "old"},
        {"signal": "reward"},
    ],
)
def test_flowbalance_follows_its_equations(options):
    loss = learn(make_method(**options), Example()).loss
    assert loss == pytest.approx(plain_flowbalance(Example(), **options))
    assert loss != pytest.approx(plain_flowbalance(Example()))


@pytest.mark.parametrize(("step", "eta_a", "beta_g"), [(1, 15, 0), (6, 10, 1), (11, 5, 2), (99, 5, 2)])
def test_schedules_are_linear_and_then_hold(step, eta_a, beta_g):
    method = make_method(eta_a_final=5, beta_g=0, beta_g_final=2, schedule_steps=11)
    assert learn(method, Example(step=step)).loss == pytest.approx(plain_flowbalance(Example(), eta_a, beta_g))


def test_a_lone_success_is_pushed_up_by_default_but_not_in_the_released_form():
    lone = {"rewards": (1, 0, 0, 0), "contexts": (None, 0, 0, 0)}
    assert (learn(make_method(), Example(**lone)).gradients[0] < 0).all()
    assert (learn(make_method(**RELEASED), Example(**lone)).gradients[0] == 0).all()


def test_each_cell_has_its_own_log_z():
    result = learn(make_method(cells="context", log_z_from="current"), Example(contexts=(0, None, 0, None)))
    # Residuals are centred in a cell, and a response's gradient adds up to twice its residual.
    first, second, third, fourth = (gradient.sum().item() for gradient in result.gradients)
    assert (first, second) == pytest.approx((-third, -fourth))


def test_the_kl_term_pulls_to_the_reference():
    example = Example(rewards=(1, 1, 1, 1))
    ratios = (torch.cat(example.reference) - torch.cat(example.policy)).exp()
    result = learn(make_method("grpo", kl_coef=0.1), example)
    assert result.loss == pytest.approx(0.1 * (ratios - 1 - ratios.log()).mean().item())
    assert result.gradient == pytest.approx((0.1 * (1 - ratios) / 8).tolist())


def test_without_the_dual_clip_a_failure_is_pushed_down_at_any_ratio():
    assert learn(make_method("grpo", dual_clip=4), Example()).gradient[-1] == pytest.approx(
        0.866024 * math.exp(1.2) / 8
    )


@pytest.mark.parametrize("name", ["grpo", "rlsd", "flowrl"])
def test_on_policy_the_samplers_rounding_trips_no_clip(name):
    result = learn(make_method(name), Example(on_policy=True))
    assert result.terms["loss/clipped_share"] == 0
    assert result.gradient == learn(make_method(name), Example(old=Example().policy)).gradient


def test_rlsd_fades_into_grpo():
    def gradient(name, step=1, **options):
        return learn(make_method(name, **options), Example(step=step)).gradient

    assert gradient("rlsd", step=30) == gradient("rlsd", lam=0.25, lam_decay_steps=0)
    assert gradient("rlsd", step=59) != gradient("rlsd", step=60) == gradient("grpo")


@pytest.mark.parametrize("name", METHODS)
def test_importance_weights_are_truncated_constants(name):
    def example():
        return random_example(0, (4, 9, 1, 3), on_policy=True)

    plain, weighted = learn(make_method(name), example()), learn(make_method(name, importance_cap=1.1), example())
    log_ratios = [ours - theirs for ours, theirs in zip(example().policy, example().sampled, strict=True)]
    if name.startswith("flow"):
        log_ratios = [log_ratio.mean().expand_as(log_ratio) for log_ratio in log_ratios]
    ratios = torch.cat(log_ratios).exp()
    assert ratios.min() < 1 and ratios.max() > 1.1
    assert weighted.gradient == pytest.approx((torch.cat(plain.gradients) * ratios.clamp(max=1.1)).tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_opsd_over_the_whole_vocabulary_is_the_plain_kl(dtype):
    logits, teacher = torch.randn(2, 50, 7, dtype=dtype, generator=torch.Generator().manual_seed(0))
    teacher[:, 0] = -math.inf
    student, teacher = logits.requires_grad_().log_softmax(-1), teacher.log_softmax(-1)
    scores = Scores(Outcome(1, [1], [50], [0]), {0: student[:, 0]}, {})
    loss = make_method("opsd", kl_cap=1e6).loss(scores, {0: Policy(student[:, 0], None, student, teacher)})
    loss.total.backward()
    expected = torch.nn.functional.kl_div(student, teacher.exp(), reduction="sum")
    assert loss.total.item() == pytest.approx(expected.item(), rel=1e-5)
    assert torch.allclose(logits.grad, student.exp() - teacher.exp(), atol=1e-5)


def test_the_flowrl_head_gives_one_repeatable_value_for_each_prompt():
    head, hidden = make_method("flowrl").make_head(16).train(), torch.randn(3, 16)
    assert head(hidden).shape == (3, 1)
    assert torch.equal(head(hidden), head(hidden))
