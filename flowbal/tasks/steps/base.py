"""The rules of one step-wise problem. A state is any hashable value, and an action is one line of text."""

from __future__ import annotations

import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from flowbal.recipe.steps import Task

SUCCESS = 100.0
LEAST_REWARD = 1e-5
MAX_ENUMERATED_STATES = 20_000


class Walk(NamedTuple):
    states: tuple[Any, ...]  # one more than the actions; the last is None after an illegal or fatal action
    actions: tuple[str, ...] = ()

    @property
    def state(self) -> Any:
        return self.states[-1]

    def then(self, action: str, state: Any) -> Walk:
        return Walk((*self.states, state), (*self.actions, action))


class Environment(ABC):
    """Built from a problem's spec, as `Environment(**spec)`. A bad spec raises ValueError."""

    rules: str  # opens every prompt
    statement: str  # what stays true throughout this problem, such as its goal
    start: Any
    max_steps: int
    subset: str | None = None  # the variant from which this problem's solved examples come
    splits: Sequence[str] = ("test", "train")  # of generated problems
    labels: Sequence[str] = ()  # the answers, if a solution also answers a question
    # The defaults of a recipe's `task`.
    policy, sees, shots, reference_weight = "choose", "state", 1, 0.0

    @classmethod
    @abstractmethod
    def generate(cls, random: Random, subset: str | None, split: str) -> dict[str, Any]:
        """A spec, of JSON values. The split `example` is for prompts, and must never give a test problem."""

    @abstractmethod
    def actions(self, state: Any) -> Sequence[str]:
        """The legal ones, in a fixed order."""

    @abstractmethod
    def after(self, state: Any, action: str) -> Any:
        """The next state after a legal action, or None if it ends the trajectory as a failure."""

    @abstractmethod
    def solved(self, state: Any) -> bool: ...

    @abstractmethod
    def describe(self, state: Any) -> str:
        """On one line."""

    def progress(self, state: Any) -> float:
        """The share of the goal that is met."""
        return float(self.solved(state))

    def label(self, state: Any) -> str | None:
        """Which of `labels` a solved state gives."""
        return None

    def parse(self, state: Any, line: str) -> str | None:
        """The action that a written line attempts, legal or not. None if the line is no step at all."""
        named = [own for own in self.actions(state) if re.search(rf"(?<!\w){re.escape(own)}(?!\w)", line, re.I)]
        return max(named, key=len, default=None)

    def imagine(self, state: Any, action: str, text: str) -> Any:
        """The state that a model's `text` describes, for predicted transitions; None if it describes none."""
        raise NotImplementedError

    def log_reward(self, walk: Walk, solved: bool, reference: Sequence[float], task: Task) -> float:
        """`reference` has the untrained model's log-prob of each action, unless its weight is 0."""
        plain = SUCCESS if solved else task.failure_reward + task.progress_reward * self.goal_share(walk)
        if not task.reference_weight:
            return math.log(plain + self.max_steps)
        bonus = math.log(task.reference_weight) + self.log_bonus(reference)
        return math.log(plain + math.exp(bonus)) if plain else bonus

    def log_bonus(self, reference: Sequence[float]) -> float:
        return sum(reference)

    def solution(self) -> Sequence[str] | None:
        """By default the first that a depth-first search finds."""
        waiting, seen = [Walk((self.start,))], set()
        while waiting:
            if self.is_success(walk := waiting.pop()):
                return walk.actions
            if (place := (walk.state, len(walk.actions))) not in seen:
                seen.add(place)
                waiting += [self.take(walk, action) for action in self.options(walk)[::-1]]
        return None

    # What follows from the rules.

    def is_success(self, walk: Walk) -> bool:
        return walk.state is not None and self.solved(walk.state)

    def goal_share(self, walk: Walk) -> float:
        return 0 if walk.state is None else self.progress(walk.state)

    def options(self, walk: Walk) -> Sequence[str]:
        """Empty once the walk has ended."""
        ended = walk.state is None or len(walk.actions) >= self.max_steps or self.is_success(walk)
        return () if ended else self.actions(walk.state)

    def take(self, walk: Walk, action: str) -> Walk:
        return walk.then(action, self.after(walk.state, action) if action in self.options(walk) else None)

    def replay(self, lines: Iterable[str]) -> Walk:
        """Follows written lines to the end of the walk. Lines that are no steps are passed over."""
        walk = Walk((self.start,))
        for line in lines:
            if not (options := self.options(walk)):
                break
            if (action := line if line in options else self.parse(walk.state, line)) is not None:
                walk = self.take(walk, action)
        return walk

    def chance(self) -> float | None:
        """That a uniform policy succeeds, exactly. None if there are too many states to count."""

        @functools.cache
        def onwards(state: Any, depth: int) -> float:
            if onwards.cache_info().currsize > MAX_ENUMERATED_STATES:
                return math.nan
            if not (options := self.options(walk := Walk((state,), ("",) * depth))):
                return float(self.is_success(walk))
            return math.fsum(onwards(self.after(state, action), depth + 1) for action in options) / len(options)

        return None if math.isnan(found := onwards(self.start, 0)) else found
