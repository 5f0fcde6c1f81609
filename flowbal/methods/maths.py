"""What the methods share, so that they differ in nothing but their objectives."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from flowbal.methods.base import Loss, Scores

STD_EPSILON = 1e-6
ROUNDING = 1e-12  # relative to the largest reward
MAX_LOG_RATIO = 20.0


def advantages(rewards: Sequence[float]) -> list[float]:
    """Rewards standardised within their group. Equal rewards, and a group of one, give exactly 0."""
    if len(rewards) < 2:
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    # A sign gate would turn a deviation that is only rounding error into a whole signal.
    noise = ROUNDING * max(map(abs, rewards))
    deviations = [reward - mean if abs(reward - mean) > noise else 0.0 for reward in rewards]
    std = math.hypot(*deviations) / math.sqrt(len(rewards) - 1)
    return [deviation / (std + STD_EPSILON) for deviation in deviations]


def sign(value: float) -> float:
    return math.copysign(1, value) if value else 0.0


def ratio(log_ratio: Tensor) -> Tensor:
    """Bounded before `exp`, where an overflow would leave a finite loss with a NaN gradient."""
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def ratio_anchor(scores: Scores, index: int, logprobs: Tensor) -> Tensor:
    """A ratio's denominator. On-policy it is the training pass itself, so the sampler's rounding trips no clip."""
    return logprobs.detach() if scores.on_policy else scores.old[index]


def importance_weight(learner: Tensor, sampled: Tensor, cap: float | None, *, per_token: bool) -> Tensor | float:
    """Truncated learner-over-sampler probability: for each token, or its geometric mean over the response."""
    if cap is None:
        return 1.0
    log_ratio = learner.detach() - sampled
    return ratio(log_ratio if per_token else log_ratio.mean()).clamp(max=cap)


def token_kl(logprobs: Tensor, reference: Tensor) -> Tensor:
    """For each token, the non-negative estimate `r - 1 - log r` of KL(policy || reference)."""
    log_ratio = (reference - logprobs).clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def sum_losses(losses: Iterable[Loss]) -> Loss:
    """Joins the losses of single responses."""
    totals, terms = [], defaultdict(list)
    for loss in losses:
        totals.append(loss.total)
        for name, values in loss.terms.items():
            terms[name].append(values.detach().flatten().to(loss.total.dtype))
    return Loss(torch.stack(totals).sum(), {name: torch.cat(values) for name, values in terms.items()})
