"""Takes each step's prompts through sampling and grading, and hands out the groups as they finish."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from flowbal.recipe.schema import Recipe
from flowbal.records import Group, Request, Response, Sampling
from flowbal.rollout.pool import SamplerPool
from flowbal.tasks.grading.pool import GraderPool
from flowbal.tasks.hindsight import HindsightPrompter
from flowbal.tasks.prompts import derive_seed
from flowbal.tasks.stream import PromptStream


@dataclass
class Rollouts:
    recipe: Recipe
    stream: PromptStream
    samplers: SamplerPool
    graders: GraderPool
    hindsight: HindsightPrompter | None = None
    admitted: dict[int, list[asyncio.Future[Group]]] = field(default_factory=dict)  # by step, until it is learned

    def admit(self, step: int) -> None:
        """Starts on `step`, and on the later ones that may use today's weights.

        This pacing is all that bounds staleness. Throwing late groups away instead would punish long answers.
        """
        for ahead in range(step, min(step + self.recipe.rollout.max_staleness, self.recipe.steps) + 1):
            if ahead not in self.admitted:
                self.admitted[ahead] = list(map(asyncio.ensure_future, self._start(ahead, self.stream.groups(ahead))))

    def learned(self, step: int) -> None:
        del self.admitted[step]

    def memory(self) -> dict[str, Any]:
        """What a checkpoint has to keep beside the groups that are waiting."""
        return {}

    def restore(self, groups: Sequence[Group]) -> None:
        """Groups that were sampled before a checkpoint, for steps after it."""
        for group in groups:
            future = asyncio.get_running_loop().create_future()
            future.set_result(group)
            self.admitted.setdefault(group.index // self.stream.prompts_per_step + 1, []).append(future)

    def waiting(self, through_step: int) -> list[Group]:
        """The groups of the admitted steps that are whole."""
        steps = [futures for step, futures in self.admitted.items() if step <= through_step]
        return [future.result() for futures in steps if all(map(_succeeded, futures)) for future in futures]

    def _start(self, step: int, groups: list[Group]) -> Iterable[Awaitable[Group]]:
        return map(self._grade, groups, self.samplers.sample([self._requests(group) for group in groups]))

    def _requests(self, group: Group) -> list[Request]:
        sampling = Sampling(self.recipe.rollout.max_response_tokens, self.recipe.rollout.temperature)
        return [
            Request(group.prompt, sampling, derive_seed(self.recipe.seed, group.index, sample), group.index)
            for sample in range(self.recipe.rollout.responses_per_prompt)
        ]

    async def _grade(self, group: Group, sampled: Awaitable[list[Response]]) -> Group:
        group.responses = await sampled
        rewards = await self.graders.grade([response.text for response in group.responses], group.problem)
        for response, reward in zip(group.responses, rewards, strict=True):
            response.reward = reward
        if self.hindsight is not None:
            await asyncio.to_thread(self.hindsight.attach, group)
        return group


def _succeeded(future: "asyncio.Future[Group]") -> bool:
    return future.done() and not future.cancelled() and future.exception() is None
