"""OPSD: on-policy self-distillation, from the hindsight teacher into the policy. Rewards only choose the context."""

import math

import torch
from torch import Tensor

from flowbal.methods.base import Loss, Method, Needs, Outcome, Policy, Scores
from flowbal.methods.maths import importance_weight, sum_losses
from flowbal.recipe.methods import OpsdOptions

MAX_LOG_TOP_MASS = -1e-7  # leaves the last bucket some mass, even if the top tokens are the whole vocabulary


class Opsd(Method[OpsdOptions]):
    own_context = True

    def needs(self, outcome: Outcome) -> Needs:
        taught = [index for index, context in enumerate(outcome.contexts) if context is not None]
        return Needs(sum(outcome.lengths[index] for index in taught), policy=taught)

    def loss(self, scores: Scores, policy: dict[int, Policy]) -> Loss:
        return sum_losses(self._response_loss(policy[index], scores.sampled[index]) for index in policy)

    def _response_loss(self, policy: Policy, sampled: Tensor) -> Loss:
        assert policy.top is not None and policy.hindsight_top is not None
        student, teacher = _with_rest(policy.top), _with_rest(policy.hindsight_top)
        kl = (teacher.exp() * (teacher - student)).sum(-1)
        cap = self.options.kl_cap or math.inf
        weight = importance_weight(policy.logprobs, sampled, self.options.importance_cap, per_token=True)
        return Loss((weight * kl.clamp(max=cap)).sum(), {"loss/kl": kl, "loss/clipped_share": kl > cap})


def _with_rest(top: Tensor) -> Tensor:
    """From [tokens, k] log-probs to [tokens, k + 1], the last being that of all other tokens."""
    top = top.clamp(min=torch.finfo(top.dtype).min)  # a token of probability 0 must give 0, not 0 * inf
    log_mass = top.logsumexp(-1, keepdim=True).clamp(max=MAX_LOG_TOP_MASS)
    return torch.cat([top, (-log_mass.expm1()).log()], dim=-1)
