"""SFT, and then clipped PPO on success, with a value head and a KL term. One action is one step of the problem."""

import torch
from torch import nn

from flowbal.methods.base import Loss, Needs, Outcome, Policy, Scores
from flowbal.methods.maths import ratio, token_kl
from flowbal.methods.stepwise import Imitation, StateValue, candidates, step_logprobs
from flowbal.recipe.steps import PpoOptions

VALUE_SPEED = 10


class Ppo(Imitation[PpoOptions]):
    whole_groups = True
    head_reads_last_token = True

    def make_head(self, hidden_size: int) -> nn.Module:
        return StateValue(hidden_size, VALUE_SPEED)

    def needs(self, outcome: Outcome) -> Needs:
        if self.options.stage(outcome.step) == "sft":
            return super().needs(outcome)
        scored, choices = candidates(outcome.trajectories), sum(len(own.choices) for own in outcome.trajectories)
        return Needs(choices, policy=scored, reference=scored, old=scored)

    def loss(self, scores: Scores, policy: dict[int, Policy]) -> Loss:
        options, trajectories = self.options, scores.outcome.trajectories
        if options.stage(scores.outcome.step) == "sft":
            return super().loss(scores, policy)
        views = {index: own.logprobs for index, own in policy.items()}, scores.old, scores.reference
        logprobs, old, reference = (torch.cat(step_logprobs(trajectories, view)) for view in views)
        heads = [policy[taken].head for own in trajectories for taken, _ in own.choices]
        values = torch.stack([head for head in heads if head is not None])
        errors = values.new_tensor([own.solved for own in trajectories for _ in own.choices]) - values
        unclipped, advantages = ratio(logprobs - old), errors.detach()
        gains = torch.minimum(unclipped * advantages, unclipped.clamp(1 - options.clip, 1 + options.clip) * advantages)
        kl = token_kl(logprobs, reference)
        losses = -gains + options.kl_coef * kl + options.value_coef * errors.square()
        return Loss(losses.sum(), {"loss/advantage": advantages.abs(), "loss/kl": kl})
