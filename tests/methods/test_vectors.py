"""Losses and gradients worked out independently of this code, in float64."""

import pytest
import torch

from flowbal.methods import Outcome, Policy, Scores, advantages
from tests.methods.support import PAPER, RELEASED, Example, learn, make_method


def exactly(expected):
    return pytest.approx(expected, abs=1e-6, rel=0)


def per_token(per_response):
    return [value for value, tokens in zip(per_response, Example().policy, strict=True) for _ in tokens]


def test_advantages():
    assert advantages([1, 1, 0, 0]) == exactly([0.866024, 0.866024, -0.866024, -0.866024])


@pytest.mark.parametrize(
    ("options", "rewards", "contexts", "log_z", "loss", "gradient"),
    [
        (RELEASED, (1, 1, 0, 0), (1, 0, 0, 0), -4.313453, 152.384975, (0, -3.786032, 2.775635, 6.584604)),
        (RELEASED, (1, 0, 0, 0), (None, 0, 0, 0), -8.372207, 1.949815, (0, 0.458025, -0.407407, 0.218519)),
        (RELEASED, (1, 1, 1, 1), (1, 0, 0, 0), -0.377778, 0.580123, (0, 0.271605, -0.125926, 0.214815)),
        (RELEASED, (1, 1, 0, 0), (0, 0, 0, 0), 0.05, 173.626607, (-3.260090, -2.112282, 3.172590, 7.120179)),
        ({}, (1, 1, 0, 0), (1, 0, 0, 0), 0.05, 173.626607, (-3.260090, -2.112282, 3.172590, 7.120179)),
        (
            RELEASED | {"beta_g": 0},
            (1, 1, 0, 0),
            (None,) * 4,
            -0.308333,
            162.414963,
            (-3.287173, -1.949782, 3.170506, 6.691013),
        ),
        (PAPER, (1, 1, 0, 0), (0, 0, 0, 0), -1.091667, 76.816448, (-3.508006, -2.653840, 2.887173, 3.274673)),
    ],
    ids=["donor masked", "one success", "all correct", "one cell", "default", "no guidance", "paper"],
)
def test_flowbalance(options, rewards, contexts, log_z, loss, gradient):
    result = learn(make_method(**options), Example(rewards, contexts))
    assert result.terms["loss/log_z"] == exactly(log_z)
    assert result.loss == exactly(loss)
    assert result.gradient == exactly(per_token(gradient))


def test_hindsight_gains():
    method, example = make_method(), Example()
    scores = example.scores(method.needs(example.outcome))
    loss = method.loss(scores, {index: example.training_pass(index) for index in range(4)})
    assert loss.terms["hindsight/gain"].tolist() == exactly([0.25, 1.333333, 0.35, 0.5])


def test_flowrl():
    result = learn(make_method("flowrl"), Example())
    assert result.loss == exactly(175.315098)
    assert result.head_gradient == exactly(0.683383)
    assert result.gradient == exactly(per_token([-3.409551, -2.178072, 2.761243, 8.514215]))


def test_grpo():
    result = learn(make_method("grpo"), Example())
    assert result.loss == exactly(-0.041660)
    assert result.gradient == exactly([-0.119638, -0.108253, 0, -0.097951, -0.108253, 0, 0.119638, 0])
    assert result.terms["loss/clipped_share"] == 3 / 8


def test_rlsd():
    result = learn(make_method("rlsd", lam_decay_steps=0), Example())
    assert result.loss == exactly(-0.026517)
    assert result.gradient == exactly([-0.125929, -0.113946, 0, -0.088156, -0.119078, 0, 0.113946, 0])


def test_opsd():
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05], [0.6, 0.2, 0.1, 0.1]], dtype=torch.float64).log().requires_grad_()
    teacher = torch.tensor([[0.4, 0.35, 0.05, 0.2], [0.1, 0.7, 0.1, 0.1]], dtype=torch.float64).log()
    top, ids = logits.log_softmax(-1).topk(2)
    top.retain_grad()
    method, outcome, sampled = make_method("opsd", top_k=2), Outcome(1, [1], [2], [0]), {0: top[:, 0].detach()}
    policy = Policy(top[:, 0], top=top, hindsight_top=teacher.gather(1, ids))
    loss = method.loss(Scores(outcome, sampled, sampled), {0: policy})
    mean = loss.total / method.needs(outcome).denominator
    mean.backward()
    assert loss.terms["loss/kl"].tolist() == exactly([0.020481, 0.697758])
    assert mean.item() == exactly(0.040241)
    assert top.grad.flatten().tolist() == exactly([0.1125, 0.0125, 0, 0])
    assert logits.grad.flatten().tolist() == exactly([0.05, -0.025, -0.01875, -0.00625, 0, 0, 0, 0])
