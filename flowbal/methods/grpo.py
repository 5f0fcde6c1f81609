"""GRPO (Shao et al., 2024), with an asymmetric clip, a dual clip and a token mean."""

from typing import TypeVar

import torch
from torch import Tensor

from flowbal.methods.base import Loss, Method, Needs, Outcome, Policy, Scores
from flowbal.methods.maths import advantages, importance_weight, ratio, ratio_anchor, sum_losses, token_kl
from flowbal.recipe.methods import ClippedRatioOptions

Options = TypeVar("Options", bound=ClippedRatioOptions)


class Grpo(Method[Options]):
    def needs(self, outcome: Outcome) -> Needs:
        skip = self.options.skip_equal_rewards and not self.uses_reference
        trained = [index for index, advantage in enumerate(advantages(outcome.rewards)) if advantage or not skip]
        # Skipped tokens stay in the divisor, so skipping leaves the gradient as it is.
        return Needs(sum(outcome.lengths), policy=trained, reference=trained if self.uses_reference else ())

    def loss(self, scores: Scores, policy: dict[int, Policy]) -> Loss:
        advantage = advantages(scores.outcome.rewards)
        return sum_losses(self.response_loss(scores, i, policy[i].logprobs, advantage[i]) for i in policy)

    def response_loss(
        self, scores: Scores, index: int, logprobs: Tensor, advantage: float, token_weights: Tensor | float = 1.0
    ) -> Loss:
        """`token_weights` are positive, so scaling the loss by them is the same as scaling the advantage."""
        options, anchor = self.options, ratio_anchor(scores, index, logprobs)
        unclipped = ratio(logprobs - anchor)
        # The pessimistic side of the clip depends only on the advantage's sign.
        if advantage >= 0:
            clipped = unclipped.clamp(max=1 + options.clip_high)
        else:
            clipped = unclipped.clamp(1 - options.clip_low, options.dual_clip)
        losses = -advantage * token_weights * clipped
        terms = {
            "loss/advantage": logprobs.new_full((), abs(advantage)),
            "loss/clipped_share": torch.ne(clipped, unclipped),
        }
        if self.uses_reference:
            terms["loss/kl"] = token_kl(logprobs, scores.reference[index])
            losses = losses + options.kl_coef * terms["loss/kl"]
        weight = importance_weight(anchor, scores.sampled[index], options.importance_cap, per_token=True)
        return Loss((weight * losses).sum(), terms)
