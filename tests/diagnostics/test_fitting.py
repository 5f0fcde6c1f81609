"""Training through the real loss reaches the target."""

import pytest

from flowbal.diagnostics.fitting import ALIVE, SUMMED, DigitSums
from flowbal.diagnostics.space import Space, total_variation
from flowbal.recipe.methods import FlowBalanceOptions, GrpoOptions

TASK = DigitSums()


def test_the_listed_responses_hold_all_the_probability():
    assert TASK.distribution(TASK.reference).sum() == pytest.approx(1)
    assert (len(TASK.responses), sum(TASK.rewards)) == (17, 7)


def test_fixed_energies_reach_the_target():
    options = FlowBalanceOptions(eta_a=1.5, beta_g=2, tau=2, rho=0)
    space = TASK.space(options)
    assert total_variation(TASK.distribution(TASK.reference), space.target(options)) > 0.2
    assert total_variation(TASK.train(options, steps=150), space.target(options)) < 0.02


def test_fixed_energies_reach_the_target_from_sampled_groups_too():
    options = FlowBalanceOptions(eta_a=1, rho=0, signal="reward")  # a raw reward does not depend on its group
    space = TASK.space(options)
    target = Space(space.reference, TASK.rewards, space.gains).target(options)
    assert total_variation(TASK.train(options, steps=200, seed=0), target) < 0.02


def test_with_sampled_advantages_every_correct_answer_stays_alive_but_not_under_grpo():
    space = TASK.space(SUMMED)
    flowbalance, grpo = (TASK.train(options, steps=200, seed=0) for options in (SUMMED, GrpoOptions()))
    assert min(space.success(flowbalance), space.success(grpo)) > 0.85
    assert space.correct(flowbalance).min() >= ALIVE > space.correct(grpo).min()
