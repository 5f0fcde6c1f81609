"""The contract between a method and the learner.

A method says what it `needs` for a group, the learner runs just those passes, and the method turns the scores into a
summed `loss`. Responses are named by their index in the group; every log-prob tensor has one value for each token.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from torch import Tensor, nn

from flowbal.recipe.base import MethodOptions
from flowbal.records import Trajectory

Options = TypeVar("Options", bound=MethodOptions)


@dataclass(frozen=True)
class Outcome:
    """A graded group, before any pass."""

    step: int  # from 1
    rewards: Sequence[float]
    lengths: Sequence[int]  # tokens
    contexts: Sequence[int | None]  # equal numbers mean the same hindsight prompt; None means no context
    trajectories: Sequence[Trajectory] = ()  # for step-wise methods, whose responses are candidate actions
    steps: int = 1  # in the whole run


@dataclass(frozen=True)
class Needs:
    """The passes that one group needs, as lists of responses."""

    denominator: float  # the group's share of the divisor; an update's loss is the sum of losses over the sum of these
    policy: Sequence[int] = ()  # with gradient: the responses that carry weight
    reference: Sequence[int] = ()  # the initial weights
    hindsight: Sequence[int] = ()  # the teacher, given the response's context
    old: Sequence[int] = ()  # the learner's weights before the step, where the sampler's values are too rough
    current: Sequence[int] = ()  # the learner's weights just before this group's update, without gradient


@dataclass
class Scores:
    """A group's log-probs without gradient."""

    outcome: Outcome
    sampled: dict[int, Tensor]  # the sampler's, for every response
    old: dict[int, Tensor]  # for every response: the learner's where it scored them, else the sampler's
    reference: dict[int, Tensor] = field(default_factory=dict)
    hindsight: dict[int, Tensor] = field(default_factory=dict)
    current: dict[int, Tensor] = field(default_factory=dict)
    on_policy: bool = False  # the weights being trained sampled these tokens, so a ratio is exactly 1


@dataclass(frozen=True)
class Policy:
    """One response in the training pass."""

    logprobs: Tensor  # [tokens]
    head: Tensor | None = None  # scalar: the method's own head on the prompt's hidden states
    top: Tensor | None = None  # [tokens, top_k]: log-probs of the policy's likeliest tokens
    hindsight_top: Tensor | None = None  # [tokens, top_k]: the teacher's log-probs of those, without gradient


@dataclass(frozen=True)
class Loss:
    total: Tensor  # summed over the given responses, never averaged
    terms: dict[str, Tensor] = field(default_factory=dict)  # to log: each is averaged over all its elements in the step


class Method(ABC, Generic[Options]):
    uses_reference = False
    uses_hindsight = False
    own_context = False  # may a successful response be its own context?
    teacher_refresh_steps = 0  # the teacher becomes the policy after every this many steps; 0 is never
    top_k = 0  # above 0, the training pass fills in `Policy.top` and `Policy.hindsight_top`
    whole_groups = False  # `loss` always gets all of `Needs.policy`; those outside the micro-batch have no gradient
    head_reads_last_token = False  # of a response's prompt, instead of its mean

    def __init__(self, options: Options) -> None:
        self.options = options
        vars(self).update(options.traits())

    def make_head(self, hidden_size: int) -> nn.Module | None:
        """A module from [prompts, hidden_size] to [prompts, 1] that is trained and saved with the policy."""
        return None

    @abstractmethod
    def needs(self, outcome: Outcome) -> Needs: ...

    @abstractmethod
    def loss(self, scores: Scores, policy: dict[int, Policy]) -> Loss:
        """The loss of the responses in `policy`: any part of `Needs.policy`, since a group may span micro-batches."""
