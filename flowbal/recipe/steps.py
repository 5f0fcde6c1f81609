"""The options of step-wise tasks, of Flow of Reasoning, and of its baselines."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from flowbal.recipe.base import MethodOptions, Section


def _both_ends(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value, value]


_ENDS = BeforeValidator(_both_ends, json_schema_input_type=float | list[float]), Field(min_length=2, max_length=2)
Chances = Annotated[list[Annotated[float, Field(ge=0, le=1)]], *_ENDS]
Factors = Annotated[list[Annotated[float, Field(gt=0)]], *_ENDS]


class Task(Section):
    """How step-wise methods meet an environment."""

    policy: Literal["choose", "write"] | None = None
    """Draw among the legal actions by their scores, or write each step freely. By default `write` for Game24 alone."""
    sees: Literal["state", "history"] | None = None
    """The current state, or the first one and the steps since. By default `history` for Game24 alone."""
    shots: int | None = Field(default=None, ge=0, le=64)
    """Solved examples in the prompt. By default 5 for Game24, and otherwise 1."""
    transitions: Literal["exact", "predicted"] = "exact"
    """`predicted`: the model before training writes the next state. Success is still judged by the exact rules."""
    max_step_tokens: int = Field(default=64, ge=1)
    """A written step or a predicted state is cut off here. It stands in for `rollout.max_response_tokens`."""
    reference_weight: float | None = Field(default=None, ge=0)
    """λ, the weight of the untrained model's opinion in the reward. By default 1.5 (BlocksWorld) or 1 (Game24)."""
    progress_reward: float = Field(default=0, ge=0)
    """A failure gets this times the share of the goal that it has met."""
    failure_reward: float = Field(default=0, ge=0)
    """A failure gets this too."""


class StepwiseOptions(MethodOptions):
    importance_cap: None = None

    def stage(self, step: int) -> str:
        """The method that takes this step."""
        return self.name


class FlowOptions(StepwiseOptions):
    name: Literal["for"] = "for"
    loss: Literal["variance", "balance"] = "variance"
    """The variance of a group's estimates of log Z, or trajectory balance with a learned log Z."""
    epsilon: Chances = Field(default=[0.3, 0.01])
    """The chance that a step is uniform over the legal actions. A pair moves linearly from first to last step."""
    temperature: Factors = Field(default=[4, 1])
    """Of a tempered trajectory. Written steps go no higher than 2."""
    tempered_share: float = Field(default=0.5, ge=0, le=1)
    """The chance that a trajectory is tempered."""
    beta: Factors = Field(default=[1, 2])
    """The target is the reward to this power."""
    replay: Chances = Field(default=[0.3, 0.5])
    """The chance that a group is drawn from stored trajectories instead of sampled."""
    buffer_size: int = Field(default=50, ge=1)
    """Distinct trajectories kept for each problem; the lowest reward goes first."""
    priority: Literal["reward", "log_reward"] = "reward"
    """What replay draws in proportion to."""
    offline: bool = False
    """Replay a fixed set instead of the buffer, evenly: the data's own trajectories, or else a solver's."""
    local_search_tries: int = Field(default=16, ge=0)
    """Uniform ways to finish the beginning of a group's best trajectory; 0 turns local search off."""
    local_search_steps: int | None = Field(default=None, ge=1)
    """The steps that local search takes back. By default half of them."""
    log_z_start: float = 0
    """For `balance`: the first value of log Z."""
    log_z_speed: float = Field(default=100, gt=0)
    """For `balance`: log Z learns at this many times `learner.lr`."""
    star_steps: int = Field(default=0, ge=0)
    """The run's first so many steps are STaR's."""

    def stage(self, step: int) -> str:
        return "star" if step <= self.star_steps else self.name

    def at(self, ends: list[float], step: int, steps: int) -> float:
        done = (step - self.star_steps - 1) / max(1, steps - self.star_steps - 1)
        return ends[0] + min(1, done) * (ends[1] - ends[0])


class SftOptions(StepwiseOptions):
    name: Literal["sft"] = "sft"


class StarOptions(StepwiseOptions):
    name: Literal["star"] = "star"


class PpoOptions(StepwiseOptions):
    name: Literal["ppo"] = "ppo"
    sft_steps: int = Field(default=20, ge=0)
    """The run's first so many steps are SFT's."""
    clip: float = Field(default=0.2, gt=0, lt=1)
    """A step's ratio has no gradient beyond this distance from 1."""
    kl_coef: float = Field(default=0.05, ge=0)
    """The weight of the KL term to the model before training."""
    value_coef: float = Field(default=0.5, ge=0)
    """The weight of the value head's squared error."""

    def stage(self, step: int) -> str:
        return "sft" if step <= self.sft_steps else self.name

    def traits(self) -> dict[str, Any]:
        return {"uses_reference": True}


class UntrainedOptions(StepwiseOptions):
    """A baseline that only evaluates."""


class CotOptions(UntrainedOptions):
    name: Literal["cot"] = "cot"
    shots: int = Field(default=5, ge=0, le=64)
    """Solved examples before the problem."""


class TotOptions(UntrainedOptions):
    name: Literal["tot"] = "tot"
    search: Literal["bfs", "dfs"] = "bfs"
    """Breadth first or depth first."""
    beam: int = Field(default=10, ge=1)
    """Breadth first, the paths kept at each depth. Depth first, the finished paths after which it stops."""
    children: int = Field(default=3, ge=1)
    """Depth first, the best actions tried in each state."""


class RapOptions(UntrainedOptions):
    name: Literal["rap"] = "rap"
    iterations: int = Field(default=10, ge=1)
    """Rounds of selection, roll-out and backing up."""


class RandomOptions(UntrainedOptions):
    name: Literal["random"] = "random"


METHODS = (FlowOptions, SftOptions, StarOptions, PpoOptions, CotOptions, TotOptions, RapOptions, RandomOptions)
