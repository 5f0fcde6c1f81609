"""RLSD: GRPO in which a hindsight teacher decides how much of the advantage each token gets."""

from dataclasses import replace

from torch import Tensor

from flowbal.methods.base import Loss, Needs, Outcome, Scores
from flowbal.methods.grpo import Grpo
from flowbal.methods.maths import advantages, ratio, sign
from flowbal.recipe.methods import RlsdOptions


class Rlsd(Grpo[RlsdOptions]):
    def needs(self, outcome: Outcome) -> Needs:
        guided = [i for i, advantage in enumerate(advantages(outcome.rewards)) if self._guided(outcome, i, advantage)]
        return replace(super().needs(outcome), hindsight=guided)

    def response_loss(
        self, scores: Scores, index: int, logprobs: Tensor, advantage: float, token_weights: Tensor | float = 1.0
    ) -> Loss:
        if not self._guided(scores.outcome, index, advantage):
            return super().response_loss(scores, index, logprobs, advantage, token_weights)
        lam, clip = self._lam(scores.outcome.step), self.options.weight_clip
        gains = scores.hindsight[index] - logprobs.detach()
        guidance = 1 - lam + lam * ratio(sign(advantage) * gains).clamp(1 - clip, 1 + clip)
        loss = super().response_loss(scores, index, logprobs, advantage, token_weights * guidance)
        return Loss(loss.total, loss.terms | {"hindsight/gain": gains.mean().abs()})

    def _guided(self, outcome: Outcome, index: int, advantage: float) -> bool:
        return advantage != 0 and outcome.contexts[index] is not None and self._lam(outcome.step) > 0

    def _lam(self, step: int) -> float:
        decay_steps = self.options.lam_decay_steps
        return self.options.lam * (max(0, 1 - step / decay_steps) if decay_steps else 1)
