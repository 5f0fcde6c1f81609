"""Faults that leave training running, and quietly wrong."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flowbal.methods import Needs, advantages
from tests.methods.support import METHODS, PAPER, RELEASED, Example, learn, make_method, random_example

FORMS = [(name, {}) for name in METHODS] + [("flowbalance", RELEASED), ("flowbalance", PAPER), ("grpo", {"kl_coef": 1})]
every_form = pytest.mark.parametrize(("name", "options"), FORMS)
LENGTHS = (1, 300, 7, 40, 2)


def uneven_example():
    return random_example(1, LENGTHS, rewards=(0, 1, 0.25, 1, 0), contexts=(0, 1, 0, 0, None))


@every_form
@pytest.mark.parametrize("micro_batches", [[[0], [1], [2], [3], [4]], [[4, 1], [3, 0, 2]]])
def test_micro_batches_change_neither_the_gradient_nor_the_metrics(name, options, micro_batches):
    method = make_method(name, importance_cap=2, **options)
    whole, split = learn(method, uneven_example()), learn(method, uneven_example(), micro_batches)
    assert any(whole.gradient)
    assert split.gradient == pytest.approx(whole.gradient, rel=1e-10)
    assert (split.loss, split.head_gradient) == pytest.approx((whole.loss, whole.head_gradient), rel=1e-10)
    assert split.terms == pytest.approx(whole.terms, rel=1e-10)


@every_form
def test_the_order_of_responses_does_not_matter(name, options):
    order, method = [3, 0, 4, 2, 1], make_method(name, **options)
    lists = {key: values for key, values in vars(uneven_example()).items() if isinstance(values, list | tuple)}
    shuffled = learn(method, Example(**{key: [values[i] for i in order] for key, values in lists.items()}))
    gradients = learn(method, uneven_example()).gradients
    assert shuffled.gradient == pytest.approx(torch.cat([gradients[i] for i in order]).tolist())


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=16), st.randoms())
def test_advantages_follow_their_rewards_and_are_bounded(rewards, random):
    pairs = list(zip(rewards, advantages(rewards), strict=True))
    random.shuffle(pairs)
    assert advantages([reward for reward, _ in pairs]) == pytest.approx([advantage for _, advantage in pairs])
    assert all(abs(advantage) <= math.sqrt(len(rewards)) for _, advantage in pairs)


@pytest.mark.parametrize("rewards", [[0.35] * 7, [0.1] * 3, [1e9 + 0.35] * 8, [0.1 + 0.2, 0.3], [0, 0], [1]])
def test_equal_rewards_have_an_advantage_of_exactly_zero(rewards):
    assert advantages(rewards) == [0] * len(rewards)


def test_rounding_does_not_open_the_sign_gate():
    assert advantages([0.1, 0.2, 0.3])[1] == 0


@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("name", "options", "masked"), [("flowbalance", RELEASED, 1), ("opsd", {}, 4)])
def test_junk_in_a_masked_response_changes_nothing(name, options, masked, junk):
    method, spoiled = make_method(name, **options), uneven_example()
    for view in (spoiled.policy, spoiled.old, spoiled.sampled, spoiled.reference, spoiled.hindsight):
        view[masked].fill_(junk)
    everyone = range(len(LENGTHS))
    scores = spoiled.scores(Needs(0, reference=everyone, hindsight=everyone))
    spoiled.scores = lambda needs: scores  # more than it asked for
    assert learn(method, spoiled).gradient == learn(method, uneven_example()).gradient


@every_form
@pytest.mark.parametrize("view", ["policy", "old", "sampled", "reference", "hindsight"])
def test_a_log_ratio_of_200_gives_finite_gradients_in_float32(name, options, view):
    example = uneven_example()
    for key in ("policy", "old", "sampled", "reference", "hindsight"):
        setattr(example, key, [tokens.float() - 200 * (key == view) for tokens in getattr(example, key)])
    result = learn(make_method(name, importance_cap=2, **options), example)
    assert all(map(math.isfinite, [result.loss, *result.gradient, *result.terms.values()]))


@every_form
def test_the_loss_never_waits_for_the_device(name, options):
    # A tensor on the meta device has no values, so reading one raises.
    example, method = uneven_example(), make_method(name, importance_cap=2, **options)
    for key in ("policy", "old", "sampled", "reference", "hindsight"):
        setattr(example, key, [tokens.to("meta") for tokens in getattr(example, key)])
    example.head = example.head.to("meta")
    needs = method.needs(example.outcome)
    loss = method.loss(example.scores(needs), {index: example.training_pass(index) for index in needs.policy})
    assert all(tensor.is_meta for tensor in [loss.total, *loss.terms.values()])
