"""What the step-wise methods share, and the simplest of them: imitating solved trajectories, as SFT and STaR do."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from flowbal.methods.base import Loss, Method, Needs, Outcome, Policy, Scores
from flowbal.recipe.steps import StepwiseOptions
from flowbal.records import Trajectory

Options = TypeVar("Options", bound=StepwiseOptions)


def step_logprobs(trajectories: Iterable[Trajectory], logprobs: Mapping[int, Tensor]) -> list[Tensor]:
    """For each trajectory, [choices]: log P(action | state), from the token log-probs of the candidate actions."""
    sums = {index: tokens.sum() for index, tokens in logprobs.items()}
    nothing = next(iter(logprobs.values()))[:0]

    def step(taken: int, legal: Iterable[int]) -> Tensor:
        rivals = [sums[index] for index in legal]
        return (sums[taken] - torch.stack(rivals).logsumexp(0) if rivals else sums[taken])[None]

    return [torch.cat([nothing, *(step(*choice) for choice in own.choices)]) for own in trajectories]


def candidates(trajectories: Iterable[Trajectory]) -> list[int]:
    return sorted({index for own in trajectories for taken, legal in own.choices for index in (taken, *legal)})


class StateValue(nn.Module):
    """Starts at 0 for every state. Adam moves a weight by about the learning rate, so `speed` multiplies that rate."""

    def __init__(self, hidden_size: int, speed: float) -> None:
        super().__init__()
        self.linear, self.speed = nn.Linear(hidden_size, 1), speed
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.speed * self.linear(nn.functional.normalize(hidden, dim=-1))


class Imitation(Method[Options]):
    """Cross-entropy on the tokens of solved trajectories: the gold one for SFT, the policy's own for STaR."""

    def needs(self, outcome: Outcome) -> Needs:
        taken = _solved_steps(outcome)
        return Needs(sum(outcome.lengths[index] for index in taken), policy=taken)

    def loss(self, scores: Scores, policy: dict[int, Policy]) -> Loss:
        return Loss(-torch.cat([response.logprobs for response in policy.values()]).sum())


def _solved_steps(outcome: Outcome) -> list[int]:
    return candidates(trajectory for trajectory in outcome.trajectories if trajectory.solved)
