"""The nouns that travel round the loop: problem, response, group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Tokens = NDArray[np.int32]
else:
    Tokens = Any  # graders import this file, and must start quickly

SUCCESS_REWARD = 0.5


@dataclass(frozen=True, slots=True)
class Problem:
    id: str
    problem: str  # the bare question
    answer: str
    solution: str | None = None  # a worked solution, where the data has one
    instruction: str = ""  # follows the question in the prompt, and says how to give the answer
    messages: tuple[dict[str, str], ...] = ()  # chat turns before the question, such as a system prompt
    extra: dict[str, Any] = field(default_factory=dict)  # the row's other columns, for reward functions
    environment: str = ""  # for a step-wise problem: the name of its rules, which are built from `extra`


@dataclass(slots=True)
class Response:
    tokens: Tokens  # exactly as sampled, with the closing end token; never empty
    logprobs: NDArray[np.float32]  # the sampler's, at the sampling temperature
    versions: Tokens  # for each token, how many steps the weights that sampled it had trained
    finished: bool  # False if the length limit cut it off
    text: str = ""
    reward: float = 0.0
    context: int | None = None  # which of its group's `hindsight_prompts` it is scored under
    prompt: Tokens | None = None  # what it follows, if not its group's prompt: a step's action follows its state

    @property
    def success(self) -> bool:
        return self.reward >= SUCCESS_REWARD


@dataclass(frozen=True, slots=True)
class Trajectory:
    """A way through a step-wise problem. Each of its candidate actions is a response of its group."""

    actions: Sequence[str]
    solved: bool
    log_reward: float
    choices: Sequence[tuple[int, Sequence[int]]]  # the response taken, and those that it is normalised over, if any


@dataclass(slots=True)
class Group:
    index: int  # the prompt's place in the run's stream of prompts, from 0
    problem: Problem
    prompt: Tokens
    responses: list[Response] = field(default_factory=list)  # by sample index
    hindsight_prompts: list[Tokens] = field(default_factory=list)  # one for each distinct context
    context_source: str | None = None  # solution, success or answer
    trajectories: list[Trajectory] = field(default_factory=list)  # for step-wise methods
    replayed: bool = False  # they were not sampled for this step
    findings: dict[str, float | str] = field(default_factory=dict)  # the reference's answers that were new


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_ids: frozenset[int] = frozenset()  # beside the model's own


@dataclass(frozen=True, slots=True)
class Request:
    """Asks a sampler for one response."""

    prompt: Tokens
    sampling: Sampling
    seed: int
    priority: int = 0  # lower goes first
    continuation: Tokens | None = None  # the response is given, and only its log-probs at temperature 1 are wanted
    reference: bool = False  # with the adapter switched off


@dataclass(frozen=True, slots=True)
class Limits:
    """The longest sequences that a run can meet, in tokens."""

    prompt_tokens: int
    hindsight_tokens: int
    response_tokens: int
    sampler_tokens: int  # prompt and response together, evaluation included
