"""Samples and grades a benchmark. Each result is written as it comes, so an interrupted evaluation continues."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from flowbal.evaluation.results import Attempt, Result, append_result, read_results
from flowbal.evaluation.walks import AHEAD_OF_TRAINING, Walking
from flowbal.records import SUCCESS_REWARD, Problem, Request, Response, Sampling, Tokens
from flowbal.rollout.pool import SamplerPool
from flowbal.tasks.grading.pool import GraderPool
from flowbal.tasks.prompts import derive_seed
from flowbal.tasks.steps import environment_of, solution_in

WALKS_TOGETHER = 1024  # for each replica; their results are written at once


@dataclass(frozen=True)
class EvalSet:
    name: str
    problems: list[Problem]
    prompts: list[Tokens]
    attempts: int  # for each problem and seed
    sampling: Sampling
    longest: int  # tokens of a prompt and its response
    walking: Walking | None = None  # for step-wise methods, which send prompts of their own
    chances: dict[str, float | None] = field(default_factory=dict)  # a uniform policy's, as they are worked out

    def path(self, folder: Path) -> Path:
        return folder / f"{self.name}.jsonl"

    def missing(self, folder: Path, seeds: Sequence[int]) -> list[tuple[int, int]]:
        """Pairs of a problem's place and a seed."""
        done = {(result.problem_id, result.seed) for result in read_results(self.path(folder))}
        return [(i, seed) for seed in seeds for i, p in enumerate(self.problems) if (p.id, seed) not in done]


def start_evaluation(
    evaluation: EvalSet, seeds: Sequence[int], folder: Path, samplers: SamplerPool, graders: GraderPool
) -> list[asyncio.Future[None]]:
    """One future for each result that `folder` lacks."""

    def requests(place: int, seed: int) -> list[Request]:
        seeds = [derive_seed("eval", seed, evaluation.problems[place].id, i) for i in range(evaluation.attempts)]
        return [Request(evaluation.prompts[place], evaluation.sampling, own, AHEAD_OF_TRAINING) for own in seeds]

    async def keep(problem: Problem, seed: int, sampled: Awaitable[list[Response]]) -> None:
        responses = await sampled
        rewards = await graders.grade([response.text for response in responses], problem)
        attempts = []
        for response, reward in zip(responses, rewards, strict=True):
            solution = solution_in(response.text, problem) if problem.environment else None
            correct = reward >= SUCCESS_REWARD
            attempts.append(Attempt(response.text, correct, len(response.tokens), response.finished, solution))
        write(problem, Result.of(problem, seed, attempts))

    async def walk(walking: Walking, pairs: list[tuple[Problem, int]]) -> None:
        async with samplers.alone:  # so that the seconds are this batch's own
            results = await walking.results(pairs, evaluation.attempts, evaluation.sampling, samplers)
        for (problem, _), result in zip(pairs, results, strict=True):
            write(problem, result)

    def write(problem: Problem, result: Result) -> None:
        if problem.environment and problem.id not in evaluation.chances:
            evaluation.chances[problem.id] = environment_of(problem).chance()
        append_result(evaluation.path(folder), replace(result, chance=evaluation.chances.get(problem.id)))

    missing = evaluation.missing(folder, seeds)
    pairs = [(evaluation.problems[place], seed) for place, seed in missing]
    if walking := evaluation.walking:
        size = max(1, WALKS_TOGETHER * samplers.replicas // evaluation.attempts)
        return [asyncio.ensure_future(walk(walking, pairs[i : i + size])) for i in range(0, len(pairs), size)]
    sampled = samplers.sample([requests(*pair) for pair in missing])
    return [asyncio.ensure_future(keep(*pair, responses)) for pair, responses in zip(pairs, sampled, strict=True)]
