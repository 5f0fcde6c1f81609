"""A method asks for the fewest passes that give its exact gradient."""

import pytest

from flowbal.methods import Needs, Outcome
from tests.methods.support import PAPER, RELEASED, Example, learn, make_method

ALL = [0, 1, 2, 3]
# With a sibling as context: the first success gets the second, if there is one.
NONE_CORRECT = Outcome(1, (0, 0, 0, 0), (2, 3, 2, 1), (None,) * 4)
ONE_CORRECT = Outcome(1, (1, 0, 0, 0), (2, 3, 2, 1), (None, 0, 0, 0))
TWO_CORRECT = Outcome(1, (1, 1, 0, 0), (2, 3, 2, 1), (1, 0, 0, 0))
ALL_CORRECT = Outcome(1, (1, 1, 1, 1), (2, 3, 2, 1), (1, 0, 0, 0))


@pytest.mark.parametrize(
    ("name", "options", "outcome", "denominator", "passes"),
    [
        ("flowbalance", {}, NONE_CORRECT, 4, {"policy": ALL, "reference": ALL}),
        ("flowbalance", {}, ONE_CORRECT, 4, {"policy": ALL, "reference": ALL, "hindsight": ALL[1:]}),
        ("flowbalance", {}, ALL_CORRECT, 4, {"policy": ALL, "reference": ALL}),
        ("flowbalance", {}, Outcome(1, [1], [5], [0]), 0, {}),
        ("flowbalance", {"skip_equal_rewards": True}, ALL_CORRECT, 4, {}),
        ("flowbalance", {"sign_gate": False}, ALL_CORRECT, 4, {"policy": ALL, "reference": ALL, "hindsight": ALL}),
        ("flowbalance", {"rho": 0.5}, ALL_CORRECT, 4, {"policy": ALL, "reference": ALL, "old": ALL}),
        ("flowbalance", {"prior": "old"}, TWO_CORRECT, 4, {"policy": ALL, "hindsight": ALL}),
        ("flowbalance", {"beta_g": 0}, TWO_CORRECT, 4, {"policy": ALL, "reference": ALL}),
        ("flowbalance", PAPER, ALL_CORRECT, 4, {"policy": ALL, "reference": ALL, "current": ALL}),
        ("flowbalance", RELEASED, NONE_CORRECT, 0, {}),
        ("flowbalance", RELEASED, ONE_CORRECT, 3, dict.fromkeys(["policy", "reference", "hindsight"], ALL[1:])),
        ("flowbalance", RELEASED, TWO_CORRECT, 3, dict.fromkeys(["policy", "reference", "hindsight"], ALL[1:])),
        ("flowbalance", RELEASED, ALL_CORRECT, 3, {"policy": ALL[1:], "reference": ALL[1:]}),
        ("grpo", {}, ONE_CORRECT, 8, {"policy": ALL}),
        ("grpo", {}, ALL_CORRECT, 8, {}),
        ("grpo", {"skip_equal_rewards": False}, ALL_CORRECT, 8, {"policy": ALL}),
        ("grpo", {"kl_coef": 0.1}, ALL_CORRECT, 8, {"policy": ALL, "reference": ALL}),
        ("rlsd", {}, ONE_CORRECT, 8, {"policy": ALL, "hindsight": ALL[1:]}),
        ("rlsd", {}, ALL_CORRECT, 8, {}),
        ("rlsd", {"lam_decay_steps": 1}, TWO_CORRECT, 8, {"policy": ALL}),
        ("opsd", {}, NONE_CORRECT, 0, {}),
        ("opsd", {}, ONE_CORRECT, 6, {"policy": ALL[1:]}),
        ("flowrl", {}, NONE_CORRECT, 4, {"policy": ALL, "reference": ALL}),
    ],
)
def test_passes(name, options, outcome, denominator, passes):
    method = make_method(name, **options)
    needs = method.needs(outcome)
    assert needs.denominator == denominator
    asked = {view: list(getattr(needs, view)) for view in Needs.__dataclass_fields__ if view != "denominator"}
    assert {view: responses for view, responses in asked.items() if responses} == passes
    assert method.uses_reference or not needs.reference
    assert method.uses_hindsight or not needs.hindsight


@pytest.mark.parametrize("name", ["grpo", "rlsd"])
@pytest.mark.parametrize("rewards", [(1, 1, 1, 1), (0, 0.35, 0.7, 0.35)])
def test_skipping_leaves_the_gradient_as_it_is(name, rewards):
    skipped, run = (learn(make_method(name, skip_equal_rewards=skip), Example(rewards)) for skip in (True, False))
    assert (skipped.loss, skipped.gradient) == (run.loss, run.gradient)
