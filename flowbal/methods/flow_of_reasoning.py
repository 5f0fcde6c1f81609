"""Flow of Reasoning (Yu et al., 2024): fit the probability of a whole trajectory to `reward ** beta / Z`.

phi_i = beta log R_i - log P(trajectory i)
loss  = mean_i (log Z - phi_i)^2, where log Z is the group's mean phi, or is learned
"""

import torch
from torch import nn

from flowbal.methods.base import Loss, Needs, Outcome, Policy, Scores
from flowbal.methods.stepwise import Imitation, StateValue, candidates, step_logprobs
from flowbal.recipe.steps import FlowOptions


class FlowOfReasoning(Imitation[FlowOptions]):
    whole_groups = True
    head_reads_last_token = True

    def make_head(self, hidden_size: int) -> nn.Module | None:
        return StateValue(hidden_size, self.options.log_z_speed) if self.options.loss == "balance" else None

    def needs(self, outcome: Outcome) -> Needs:
        if self.options.stage(outcome.step) == "star":
            return super().needs(outcome)
        all_alike = len({tuple(trajectory.actions) for trajectory in outcome.trajectories}) == 1
        return Needs(
            1, policy=() if all_alike and self.options.loss == "variance" else candidates(outcome.trajectories)
        )

    def loss(self, scores: Scores, policy: dict[int, Policy]) -> Loss:
        options, outcome = self.options, scores.outcome
        if options.stage(outcome.step) == "star":
            return super().loss(scores, policy)
        steps = step_logprobs(outcome.trajectories, {index: own.logprobs for index, own in policy.items()})
        logprobs = torch.stack([own.sum() for own in steps])
        log_rewards = logprobs.new_tensor([trajectory.log_reward for trajectory in outcome.trajectories])
        phi = options.at(options.beta, outcome.step, outcome.steps) * log_rewards - logprobs
        # The first response belongs to the first state with a choice, which is the same for all trajectories.
        head = policy[min(policy)].head
        log_z = phi.mean().detach() if head is None else options.log_z_start + head
        terms = {"loss/log_z": log_z, "loss/residual": (log_z - phi).abs(), "policy/trajectory_logprob": logprobs}
        return Loss((log_z - phi).square().mean(), terms)
