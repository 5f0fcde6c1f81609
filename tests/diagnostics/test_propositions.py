"""The target distribution's worked examples, and the paper's four propositions."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from flowbal import flowbalance_loss
from flowbal.diagnostics.space import Space
from flowbal.methods import advantages
from flowbal.recipe.methods import FlowBalanceOptions

SIZE = 5
vectors = st.lists(st.floats(-2, 2), min_size=SIZE, max_size=SIZE).map(np.array)
rewards = st.lists(st.sampled_from([0, 1]), min_size=SIZE, max_size=SIZE).filter(lambda values: len(set(values)) > 1)
spaces = st.builds(Space, vectors.map(softmax), rewards.map(advantages), vectors)
options = st.builds(FlowBalanceOptions, eta_a=st.floats(0, 2), beta_g=st.floats(0, 2), tau=st.floats(0.75, 3))


@pytest.mark.parametrize(
    ("reference", "energies", "target"),
    [
        ((0.6, 0.4), (0.58, -0.56), (0.824258, 0.175742)),
        ((0.4, 0.35, 0.25), (0.32, -0.25, 0.09), (0.502155, 0.248484, 0.249362)),
    ],
)
def test_worked_targets(reference, energies, target):
    space = Space(reference, advantages=energies, gains=[0] * len(energies))
    assert space.target(FlowBalanceOptions(eta_a=1)) == pytest.approx(target, abs=1e-6)


@pytest.mark.parametrize(
    ("change", "success"), [({}, 0.991680), ({"beta_g": 0}, 0.982014), ({"sign_gate": False}, 0.986356)]
)
def test_worked_success_mass(change, success):
    space = Space((0.3, 0.2, 0.25, 0.25), (1, 1, -1, -1), (0.8, 0.3, 0.7, -0.2))
    assert space.success(space.target(FlowBalanceOptions(eta_a=2, **change))) == pytest.approx(success, abs=1e-6)


@given(spaces, options, vectors, st.floats(-3, 3))
def test_the_loss_is_zero_exactly_when_all_pairwise_ratios_match(space, options, errors, shift):
    def tokens(totals):
        return [torch.full((length,), total / length, dtype=torch.float64) for length, total in enumerate(totals, 1)]

    def loss(logprobs):
        reference = tokens(np.log(space.reference))
        hindsight = [values + gain for values, gain in zip(reference, space.gains, strict=True)]
        rewards = [advantage > 0 for advantage in space.advantages]
        settings = options.model_dump() | {"rho": 0, "log_z_from": "current", "loss_scale": 0.5}
        return flowbalance_loss(tokens(logprobs), reference, reference, hindsight, rewards, **settings).item()

    matching = np.log(space.target(options)) + shift
    assert loss(matching) == pytest.approx(0, abs=1e-20)
    # The loss is a sum of squares over pairs, so that one wrong ratio makes it positive.
    pairwise = np.square(errors[:, None] - errors).mean()
    assert loss(matching + errors) == pytest.approx(options.tau**2 * pairwise / 4, abs=1e-12)


@given(spaces, options, vectors)
def test_no_distribution_with_as_much_energy_is_closer_to_the_reference(space, options, nudge):
    target, energies = space.target(options), space.energies(options)
    rival, best = softmax(np.log(target) + nudge), np.eye(SIZE)[energies.argmax()]
    if (shortfall := (target - rival) @ energies) > 1e-12:
        rival += (best - rival) * min(1, shortfall / ((best - rival) @ energies))
    assert rival @ energies >= target @ energies - 1e-9
    assert space.kl(rival) >= space.kl(target) - 1e-9


@given(spaces, options, st.floats(0.01, 1))
def test_expected_reward_rises_with_eta_a(space, options, more):
    stronger = options.model_copy(update={"eta_a": options.eta_a + more})
    assert space.success(space.target(stronger)) > space.success(space.target(options))


@given(spaces, options, st.floats(-2, 2))
def test_the_gate_multiplies_the_odds_of_success(space, options, failure_gain):
    failed = np.array(space.advantages) < 0
    space = replace(space, gains=np.where(failed, failure_gain, space.gains))
    targets = (space.target(options.model_copy(update={"sign_gate": gate})) for gate in (True, False))
    gated, ungated = (target[~failed].sum() / target[failed].sum() for target in targets)
    assert gated / ungated == pytest.approx(math.exp(2 * options.beta_g * failure_gain / options.tau))
