"""A policy's way through one problem."""

import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from flowbal.recipe.schema import Recipe
from flowbal.recipe.steps import CotOptions
from flowbal.records import Problem, Sampling
from flowbal.rollout.steps.oracle import Asking, Query
from flowbal.tasks.steps import Walk, environment_of
from flowbal.tasks.steps.prompts import StepPrompts

MAX_WRITING_TEMPERATURE = 2.0  # vLLM's limit


class Walker:
    def __init__(self, problem: Problem, recipe: Recipe) -> None:
        self.problem, self.environment = problem, environment_of(problem)
        settings = {name: getattr(self.environment, name) for name, value in recipe.task if value is None}
        if isinstance(recipe.method, CotOptions):
            settings |= {"policy": "write", "sees": "history", "shots": recipe.method.shots}
        self.task = recipe.task.model_copy(update=settings)
        self.prompts, self.start = StepPrompts(self.environment, self.task), Walk((self.environment.start,))
        self.sampling = Sampling(self.task.max_step_tokens)

    def finish(self, walk: Walk, random: Random, sampling: Sampling, epsilon: float = 0) -> Asking[Walk]:
        """Each step is uniform over the legal actions with chance `epsilon`, and otherwise the policy's."""
        while options := self.environment.options(walk):
            if random.random() < epsilon or (len(options) == 1 and self.task.policy == "choose"):
                action = random.choice(options)
            elif self.task.policy == "choose":
                action = _draw(options, (yield from self.scores(walk)), sampling.temperature, random)
            else:
                cooled = replace(sampling, temperature=min(sampling.temperature, MAX_WRITING_TEMPERATURE))
                [line] = yield [Query(self.prompts.action(walk), sampling=cooled, seed=random.getrandbits(56))]
                action = self.environment.parse(walk.state, line) or line
            walk = yield from self.take(walk, action)
        return walk

    def follow(self, actions: Sequence[str]) -> Asking[Walk]:
        walk = self.start
        for action in actions:
            if self.environment.options(walk):  # a predicted state may end it early
                walk = yield from self.take(walk, action)
        return walk

    def take(self, walk: Walk, action: str) -> Asking[Walk]:
        if self.task.transitions == "exact" or action not in self.environment.options(walk):
            return self.environment.take(walk, action)
        prompt, greedy = self.prompts.transition(walk.state, action), replace(self.sampling, temperature=0)
        [text] = yield [Query(prompt, reference=True, sampling=greedy)]
        return walk.then(action, self.environment.imagine(walk.state, action, text))

    def scores(self, walk: Walk) -> Asking[list[float]]:
        prompt = self.prompts.action(walk)
        return (yield [Query(prompt, action) for action in self.environment.options(walk)])

    def solved(self, walk: Walk) -> bool:
        """By the exact rules, whatever the model took the states to be."""
        if self.task.transitions == "predicted":
            walk = self.environment.replay(walk.actions)
        return self.environment.is_success(walk)

    def log_reward(self, walk: Walk) -> Asking[float]:
        reference = []
        if self.task.reference_weight:
            reference = yield [Query(self.prompts.action(before), action, True) for before, action in steps(walk)]
        return self.environment.log_reward(walk, self.solved(walk), reference, self.task)


def beginning(walk: Walk, taken: int) -> Walk:
    return Walk(walk.states[: taken + 1], walk.actions[:taken])


def steps(walk: Walk) -> list[tuple[Walk, str]]:
    """Each action, with the walk up to it."""
    return [(beginning(walk, taken), action) for taken, action in enumerate(walk.actions)]


def _draw(options: Sequence[str], scores: list[float], temperature: float, random: Random) -> str:
    best = max(scores)
    if not temperature:
        return options[scores.index(best)]
    return random.choices(options, [math.exp((score - best) / temperature) for score in scores])[0]
