"""A response space that is small enough to list, so that the target distribution is known exactly."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import rel_entr, softmax

from flowbal.methods.flowbalance import energy
from flowbal.recipe.methods import FlowBalanceOptions

Distribution = NDArray[np.float64]


@dataclass(frozen=True)
class Space:
    reference: Sequence[float]  # probabilities
    advantages: Sequence[float]  # above 0 for the correct responses
    gains: Sequence[float]

    def energies(self, options: FlowBalanceOptions) -> NDArray[np.float64]:
        return np.array([energy(options, *pair) for pair in zip(self.advantages, self.gains, strict=True)])

    def target(self, options: FlowBalanceOptions) -> Distribution:
        """Where the loss is 0, with rho = 0."""
        return softmax(np.log(self.reference) + self.energies(options) / options.tau)

    def correct(self, distribution: Distribution) -> NDArray[np.float64]:
        return distribution[np.array(self.advantages) > 0]

    def success(self, distribution: Distribution) -> float:
        return float(self.correct(distribution).sum())

    def simpson(self, distribution: Distribution) -> float:
        """The chance that two correct samples differ."""
        return float(1 - np.square(self.correct(distribution) / self.success(distribution)).sum())

    def kl(self, distribution: Distribution) -> float:
        return float(rel_entr(distribution, self.reference).sum())


def total_variation(first: Distribution, second: Distribution) -> float:
    return float(np.abs(first - second).sum() / 2)
