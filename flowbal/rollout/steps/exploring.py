"""Where a step-wise group's trajectories come from: exploration, local search, replay, offline data or the gold one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from random import Random

from flowbal.recipe.schema import Recipe
from flowbal.recipe.steps import FlowOptions, StepwiseOptions
from flowbal.records import Group
from flowbal.rollout.steps.oracle import Asking, together
from flowbal.rollout.steps.walker import Walker, beginning
from flowbal.tasks.prompts import derive_seed
from flowbal.tasks.steps import Walk

SOLVER_TRIES, SOLVER_FAILURES = 400, 40
LEAST_PRIORITY = 1e-6

Rewarded = tuple[Walk, float]  # with its log reward


@dataclass
class Memory:
    """What a run has found. It changes only when a step has been learned, so a checkpoint can hold it exactly."""

    buffers: dict[str, list[tuple[list[str], float]]] = field(default_factory=dict)  # by problem, the best first
    reference: dict[str, float | str] = field(default_factory=dict)  # the untrained model's answers

    def remember(self, group: Group, size: int) -> None:
        self.reference |= group.findings
        if size and not group.replayed:
            kept = {tuple(actions): reward for actions, reward in self.buffers.get(group.problem.id, [])}
            kept = {tuple(own.actions): own.log_reward for own in group.trajectories} | kept
            ranked = sorted(kept.items(), key=lambda pair: (-pair[1], pair[0]))
            self.buffers[group.problem.id] = [(list(actions), reward) for actions, reward in ranked[:size]]


class Explorer:
    """One group's. What it replays is drawn at once, from the memory as it is when the step is admitted."""

    def __init__(self, recipe: Recipe, walker: Walker, memory: Memory, step: int, index: int) -> None:
        assert isinstance(recipe.method, StepwiseOptions)
        self.walker, self.step, self.steps = walker, step, recipe.steps
        self.random, self.count = Random(derive_seed(recipe.seed, index)), recipe.rollout.responses_per_prompt
        self.stage, self.stored = recipe.method.stage(step), list[Sequence[str]]()
        self.flow = recipe.method if isinstance(recipe.method, FlowOptions) and self.stage == "for" else None
        if self.stage == "sft":
            self.stored = [(walker.problem.solution or "").split("\n")]
        elif self.flow and self.random.random() < self._now(self.flow.replay):
            self.stored = self._offline() if self.flow.offline else self._replay(self.flow, memory)

    def trajectories(self) -> Asking[list[Rewarded]]:
        walker = self.walker
        plans = map(walker.follow, self.stored) if self.stored else (self._explore() for _ in range(self.count))
        walks = yield from together(plans)
        if not self.flow:
            return [(walk, 0.0) for walk in walks]
        found = yield from self._rewarded(walks)
        if not self.stored:
            found += yield from self._search_locally(self.flow, *max(found, key=lambda pair: pair[1]))
        return found

    def _explore(self) -> Asking[Walk]:
        flow, sampling = self.flow, self.walker.sampling
        if flow and self.random.random() < flow.tempered_share:
            sampling = replace(sampling, temperature=self._now(flow.temperature))
        return self.walker.finish(self.walker.start, self._fork(), sampling, self._now(flow.epsilon) if flow else 0)

    def _search_locally(self, flow: FlowOptions, best: Walk, bar: float) -> Asking[list[Rewarded]]:
        length = len(best.actions)
        kept = beginning(best, max(0, length - (flow.local_search_steps or max(1, length // 2))))
        tries = (
            self.walker.finish(kept, self._fork(), self.walker.sampling, 1) for _ in range(flow.local_search_tries)
        )
        walks = yield from together(tries)
        candidates = yield from self._rewarded(walks)
        return [(walk, reward) for walk, reward in candidates if reward > bar]

    def _rewarded(self, walks: list[Walk]) -> Asking[list[Rewarded]]:
        rewards = yield from together(map(self.walker.log_reward, walks))
        return list(zip(walks, rewards, strict=True))

    def _replay(self, flow: FlowOptions, memory: Memory) -> list[Sequence[str]]:
        if not (buffer := memory.buffers.get(self.walker.problem.id)):
            return []
        by_reward, best = flow.priority == "reward", buffer[0][1]
        weights = [math.exp(reward - best) if by_reward else max(reward, LEAST_PRIORITY) for _, reward in buffer]
        return self.random.choices([actions for actions, _ in buffer], weights, k=self.count)

    def _offline(self) -> list[Sequence[str]]:
        problem, environment = self.walker.problem, self.walker.environment
        if not (fixed := problem.extra.get("offline")):
            random, right, wrong = Random(problem.id), [(problem.solution or "").split("\n")], list[list[str]]()
            for _ in range(SOLVER_TRIES):
                walk = self.walker.start
                while options := environment.options(walk):
                    walk = environment.take(walk, random.choice(options))
                (right if environment.is_success(walk) else wrong).append(list(walk.actions))
            fixed = [*random.choices(right, k=SOLVER_FAILURES // 4), *wrong[:SOLVER_FAILURES]]
        return self.random.choices(fixed, k=self.count)

    def _now(self, ends: list[float]) -> float:
        assert self.flow is not None
        return self.flow.at(ends, self.step, self.steps)

    def _fork(self) -> Random:
        return Random(self.random.getrandbits(64))
