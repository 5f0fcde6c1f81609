"""What a step-wise policy reads: plain text to continue, so that base models serve too.

What changes least comes first, since a beginning that prompts share is computed once.
"""

import functools
from collections.abc import Sequence
from itertools import islice

from flowbal.recipe.steps import Task
from flowbal.tasks.steps import Environment, Walk
from flowbal.tasks.steps.problems import TRIES_FOR_EACH, generated, question

TRANSITION_EXAMPLES = 2
JUDGE, APPROVAL = "Is this a good step? Answer yes or no:", "yes"


class StepPrompts:
    """Each prompt ends with a colon, and is continued by a space, a line of text and a line break."""

    def __init__(self, environment: Environment, task: Task) -> None:
        self.environment, self.task = environment, task
        shown = [f"{self._whole(*example)}\n" for example in self._examples(task.shots or 0)]
        self.opening = "".join([environment.rules, "\n\n", *shown])

    def action(self, walk: Walk) -> str:
        if self.task.sees == "history":
            return f"{self.opening}{self._whole(self.environment, walk)}Step {len(walk.states)}:"
        return f"{self.opening}{self.environment.statement}\n{_situation(self.environment, walk, len(walk.actions))}"

    def judgement(self, walk: Walk, action: str) -> str:
        return f"{self.action(walk)} {action}\n{JUDGE}"

    def label(self) -> str:
        return f"{question(self.environment)}\nAnswer, {' or '.join(self.environment.labels)}:"

    def transition(self, state: object, action: str) -> str:
        def ask(environment: Environment, before: object, action: str) -> str:
            return f"State: {environment.describe(before)}\nAction: {action}\nNext state:"

        shown = [
            f"{ask(own, before, taken)} {own.describe(after)}\n\n"
            for own, walk in self._examples(TRANSITION_EXAMPLES)
            for before, taken, after in zip(walk.states, walk.actions, walk.states[1:], strict=False)
        ]
        return "".join([*shown, ask(self.environment, state, action)])

    def _whole(self, environment: Environment, walk: Walk) -> str:
        if self.task.sees == "history":
            steps = (f"Step {number}: {action}\n" for number, action in enumerate(walk.actions, 1))
            return "".join([question(environment), "\n", *steps])
        steps = (f"{_situation(environment, walk, i)} {action}\n" for i, action in enumerate(walk.actions))
        return "".join([environment.statement, "\n", *steps])

    def _examples(self, count: int) -> Sequence[tuple[Environment, Walk]]:
        own = question(self.environment)
        found = _solved(type(self.environment), self.environment.subset, count + 1)
        return [example for example in found if question(example[0]) != own][:count]


def _situation(environment: Environment, walk: Walk, taken: int) -> str:
    return f"State: {environment.describe(walk.states[taken])}\nStep {taken + 1}:"


@functools.cache
def _solved(kind: type[Environment], subset: str | None, count: int) -> list[tuple[Environment, Walk]]:
    found = islice(generated(kind, subset, "example", count * TRIES_FOR_EACH), count)
    return [(environment, environment.replay(environment.solution() or ())) for _, environment in found]
