"""Evaluates a step-wise policy or a search: no exploration, no local search, and the environment as the judge."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from flowbal.evaluation.results import Attempt, Result
from flowbal.recipe.schema import Recipe
from flowbal.recipe.steps import RandomOptions, RapOptions, TotOptions
from flowbal.records import Problem, Sampling
from flowbal.rollout.pool import SamplerPool
from flowbal.rollout.steps.oracle import Asking, Oracle, Query, together
from flowbal.rollout.steps.search import rap, tree_of_thoughts
from flowbal.rollout.steps.walker import Walker
from flowbal.tasks.prompts import Prompter, derive_seed

AHEAD_OF_TRAINING = -1


@dataclass(frozen=True)
class Walking:
    recipe: Recipe
    prompter: Prompter
    max_tokens: int

    async def results(
        self, pairs: Sequence[tuple[Problem, int]], attempts: int, sampling: Sampling, samplers: SamplerPool
    ) -> list[Result]:
        """For each problem and seed."""
        oracle, start = Oracle(self.prompter, samplers, self.max_tokens, AHEAD_OF_TRAINING, {}), time.perf_counter()
        walkers = {problem.id: Walker(problem, self.recipe) for problem, _ in pairs}
        plans = (self._solve(walkers[problem.id], seed, attempts, sampling, oracle) for problem, seed in pairs)
        results = await oracle.run(together(plans))
        seconds = (time.perf_counter() - start) / sum(len(result.attempts) for result in results)
        return [replace(result, seconds=seconds) for result in results]

    def _solve(self, walker: Walker, seed: int, attempts: int, sampling: Sampling, oracle: Oracle) -> Asking[Result]:
        method, problem, environment = self.recipe.method, walker.problem, walker.environment
        randoms = [Random(derive_seed("eval", seed, problem.id, attempt)) for attempt in range(attempts)]
        if isinstance(method, TotOptions):
            walks = [(yield from tree_of_thoughts(walker, method))]
        elif isinstance(method, RapOptions):
            walks = [(yield from rap(walker, method))]
        else:
            epsilon = isinstance(method, RandomOptions)
            walks = yield from together(walker.finish(walker.start, own, sampling, epsilon) for own in randoms)

        # The answer of most walks that reached one. If none did, the model has to guess.
        labels = Counter(environment.label(walk.state) for walk in walks if environment.is_success(walk))
        prediction = next((label for label, _ in labels.most_common(1)), None)
        if environment.labels and not prediction and isinstance(method, RandomOptions):
            prediction = randoms[0].choice(environment.labels)
        elif environment.labels and not prediction:
            scores = yield [Query(walker.prompts.label(), label) for label in environment.labels]
            prediction = environment.labels[scores.index(max(scores))]

        tries = []
        for walk in walks:
            text, tokens = "\n".join(walk.actions), sum(len(oracle.line_tokens(action)) for action in walk.actions)
            tries.append(Attempt(text, solved := walker.solved(walk), tokens, True, text if solved else None))
        return Result.of(problem, seed, tries, prediction)
