"""Step-wise groups, in the form that learners take: every candidate action is a response to its state's prompt."""

import asyncio
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flowbal.records import Group, Response, Trajectory
from flowbal.rollout.groups import Rollouts
from flowbal.rollout.steps.exploring import Explorer, Memory
from flowbal.rollout.steps.oracle import Asking, Oracle, Query, together
from flowbal.rollout.steps.walker import Walker, steps
from flowbal.tasks.prompts import Prompter


@dataclass(kw_only=True)
class StepRollouts(Rollouts):
    prompter: Prompter
    max_tokens: int
    found: Memory

    def learned(self, step: int) -> None:
        for future in self.admitted.pop(step):
            self.found.remember(future.result(), getattr(self.recipe.method, "buffer_size", 0))

    def memory(self) -> dict[str, Any]:
        return vars(self.found)

    def _start(self, step: int, groups: list[Group]) -> Iterable[Awaitable[Group]]:
        oracle = Oracle(self.prompter, self.samplers, self.max_tokens, step, self.found.reference)
        explorers = [Explorer(self.recipe, Walker(g.problem, self.recipe), self.found, step, g.index) for g in groups]
        plans = (fill(g, explorer, oracle, g is groups[0]) for g, explorer in zip(groups, explorers, strict=True))
        everything = asyncio.ensure_future(oracle.run(together(plans)))

        async def one(group: Group) -> Group:
            await everything
            group.findings = oracle.findings if group is groups[0] else {}
            return group

        return map(one, groups)


def fill(group: Group, explorer: Explorer, oracle: Oracle, compare: bool) -> Asking[None]:
    walker, numbers = explorer.walker, dict[Query, int]()
    # SFT and STaR take the plain cross-entropy, even of a policy that chooses.
    normalised = walker.task.policy == "choose" and explorer.stage in ("for", "ppo")
    for walk, log_reward in (yield from explorer.trajectories()):
        choices = []
        for before, action in steps(walk):
            prompt, options = walker.prompts.action(before), walker.environment.options(before) if normalised else ()
            if not normalised or (action in options and len(options) > 1):
                legal = [numbers.setdefault(Query(prompt, own), len(numbers)) for own in options]
                choices.append((numbers.setdefault(Query(prompt, action), len(numbers)), legal))
        group.trajectories.append(Trajectory(walk.actions, walker.solved(walk), log_reward, choices))
    group.replayed = bool(explorer.stored)

    first = Query(walker.prompts.action(walker.start), group.trajectories[0].actions[0])
    queries = list(numbers) or [first]
    if compare:  # so that even a step that only replays measures the samplers' distance from the learners
        yield queries[:1]
    for query in queries:
        tokens = oracle.line_tokens(query.line or "")
        unscored = Response(tokens, np.empty(0, np.float32), np.full(len(tokens), explorer.step - 1, np.int32), True)
        response = oracle.responses.get(query, unscored)
        group.responses.append(replace(response, text="", prompt=oracle.prompt_tokens(query.prompt)))
