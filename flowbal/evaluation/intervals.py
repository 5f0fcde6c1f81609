"""A confidence interval for the difference between two recipes, over both training seeds and problems.

Seeds and problems are crossed random effects, so each adds to the variance of the mean. Each part is widened by its own
t quantile and the parts add in squares (Banerjee's interval). Pooling their degrees of freedom, or a bootstrap, would
be too narrow for a handful of seeds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

LEVEL = 0.95
Scores = NDArray[np.float64]  # [run, problem]


@dataclass(frozen=True)
class Interval:
    difference: float
    margin: float
    covers_seeds: bool  # False if a side has one run, which cannot show how much runs vary

    @property
    def verdict(self) -> str:
        if abs(self.difference) <= self.margin + 1e-12:
            return "noise"
        if not self.covers_seeds:
            return "needs seeds"
        return "better" if self.difference > 0 else "worse"


def difference_interval(sets: Sequence[tuple[Scores, Scores]], *, same_seeds: bool) -> Interval:
    """For the mean over `sets` of the first side less the second. A set's sides share two or more problems."""
    first, second = (np.mean([pair[side].mean(axis=1) for pair in sets], axis=0) for side in (0, 1))
    covers_seeds = min(len(first), len(second)) > 1

    def sources(ours: Scores, theirs: Scores) -> list[Scores]:
        return [ours - theirs] if same_seeds else [ours, theirs]

    problems = net_problems = 0.0
    for ours, theirs in sets:
        gaps = ours.mean(axis=0) - theirs.mean(axis=0)
        weight = _quantile(len(gaps)) ** 2 / len(gaps) / len(sets) ** 2
        problems += weight * gaps.var(ddof=1)
        if covers_seeds:  # the luck of single samples shows among the runs too, and must count only once
            luck = sum(_residual_variance(scores) / len(scores) for scores in sources(ours, theirs))
            net_problems += weight * max(gaps.var(ddof=1) - luck, 0)
    seeds = 0.0
    if covers_seeds:
        seeds = sum(_quantile(len(runs)) ** 2 * runs.var(ddof=1) / len(runs) for runs in sources(first, second))
    # A few seeds can agree by chance, which must not make the interval narrower than the problems alone do.
    return Interval(float(first.mean() - second.mean()), math.sqrt(max(seeds + net_problems, problems)), covers_seeds)


def _quantile(count: int) -> float:
    return float(stdtrit(count - 1, (1 + LEVEL) / 2))


def _residual_variance(scores: Scores) -> float:
    residuals = scores - scores.mean(axis=0) - scores.mean(axis=1, keepdims=True) + scores.mean()
    return float((residuals**2).sum() / ((scores.shape[0] - 1) * (scores.shape[1] - 1)))
