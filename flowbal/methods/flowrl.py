"""FlowRL (Zhu et al., 2025): trajectory balance, with a log Z that a head learns from the prompt."""

from torch import nn

from flowbal.methods.base import Loss, Method, Needs, Outcome, Policy, Scores
from flowbal.methods.maths import advantages, importance_weight, ratio, ratio_anchor, sum_losses, token_kl
from flowbal.recipe.methods import FlowRlOptions

HEAD_BLOCKS = 2


class FlowRl(Method[FlowRlOptions]):
    def make_head(self, hidden_size: int) -> nn.Module:
        head = nn.Sequential()
        for _ in range(HEAD_BLOCKS):
            head.extend([nn.Linear(hidden_size, hidden_size), nn.GELU(), nn.LayerNorm(hidden_size)])
        return head.append(nn.Linear(hidden_size, 1))

    def needs(self, outcome: Outcome) -> Needs:
        everyone = list(range(len(outcome.rewards)))
        return Needs(len(everyone), policy=everyone, reference=everyone)

    def loss(self, scores: Scores, policy: dict[int, Policy]) -> Loss:
        advantage = advantages(scores.outcome.rewards)
        return sum_losses(self._response_loss(scores, index, policy[index], advantage[index]) for index in policy)

    def _response_loss(self, scores: Scores, index: int, policy: Policy, advantage: float) -> Loss:
        options, logprobs, log_z, reference = self.options, policy.logprobs, policy.head, scores.reference[index]
        assert log_z is not None
        residual = log_z + (logprobs - reference).mean() - options.eta_a * advantage
        anchor = ratio_anchor(scores, index, logprobs)
        unclipped = ratio((logprobs.detach() - anchor).sum())
        weight = unclipped.clamp(1 - options.weight_clip, 1 + options.weight_clip)
        correction = importance_weight(anchor, scores.sampled[index], options.importance_cap, per_token=False)
        terms = {
            "loss/advantage": logprobs.new_full((), abs(advantage)),
            "loss/log_z": log_z,
            "loss/residual": residual.abs(),
            "loss/kl": token_kl(logprobs.detach(), reference),
            "loss/clipped_share": weight != unclipped,
        }
        return Loss(correction * weight * residual.square(), terms)
