"""The loss as a plain function, for other trainers."""

import math
import re

import pytest
import torch

import flowbal
from tests.methods.support import PAPER, RELEASED, Example


def arguments(**changes):
    example = Example()
    return {key: getattr(example, key) for key in ("policy", "old", "reference", "hindsight", "rewards")} | changes


@pytest.mark.parametrize(
    ("changes", "loss"),
    [
        ({}, 173.626607),
        ({"rewards": torch.tensor([1.0, 1, 0, 0])}, 173.626607),
        ({"hindsight": None}, 162.414963),
        ({"hindsight": [None] * 4}, 162.414963),
        (PAPER, 76.816448),
        (RELEASED, 152.384975),
        (RELEASED | {"rewards": [1, 0, 0, 0]}, 1.949815),
        (RELEASED | {"rewards": [1, 1, 1, 1]}, 0.580123),
        (RELEASED | {"contexts": [0, 0, 0, 0]}, 173.626607),
        (RELEASED | {"rewards": [0, 0, 0, 0], "hindsight": None}, 0),
    ],
)
def test_it_is_the_training_loss_and_only_the_policy_gets_a_gradient(changes, loss):
    given = arguments(**changes)
    policy, reference = given["policy"][1].requires_grad_(), given["reference"][1].requires_grad_()
    given["policy"][0].requires_grad_()
    result = flowbal.flowbalance_loss(**given)
    result.backward()
    assert result.item() == pytest.approx(loss, abs=1e-6)
    assert (policy.grad is not None) == (loss != 0)
    assert reference.grad is None


def test_half_precision_is_summed_in_float32():
    given = {key: [t.bfloat16() for t in value] for key, value in arguments().items() if key != "rewards"}
    loss = flowbal.flowbalance_loss(**arguments(**given))
    assert (loss.dtype, loss.item()) == (torch.float32, pytest.approx(173.6266, abs=0.1))


def test_an_empty_response_counts_in_the_advantages_but_is_not_trained():
    given = {key: [value[0][:0], *value[1:]] for key, value in arguments().items() if key != "rewards"}
    assert flowbal.flowbalance_loss(**arguments(**given)).item() == pytest.approx(152.384975, abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eta": 1}, "did you mean eta_a"),
        ({"tau": 0}, "tau: should be greater than 0"),
        ({"rewards": [1, 0]}, "policy: has 4 responses, but there are 2 rewards"),
        ({"rewards": [1, 0, 0, math.nan]}, "rewards: should be one finite number"),
        ({"old": Example().old[::-1]}, "old[0]: has 1 tokens, but policy[0] has 2"),
        ({"reference": [None] * 4}, "reference[0]: should be a tensor"),
        ({"hindsight": None, "contexts": [0] * 4}, "hindsight[0]: is None"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(flowbal.InputError, match=re.escape(message)):
        flowbal.flowbalance_loss(**arguments(**changes))
