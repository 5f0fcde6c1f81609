"""Samples and grades a benchmark. Each result is written as it comes, so an interrupted evaluation continues."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from flowbal.evaluation.results import Attempt, Result, append_result, read_results
from flowbal.records import SUCCESS_REWARD, Problem, Request, Response, Sampling
from flowbal.rollout.pool import SamplerPool
from flowbal.tasks.grading.pool import GraderPool
from flowbal.tasks.prompts import derive_seed

if TYPE_CHECKING:
    from flowbal.records import Tokens

AHEAD_OF_TRAINING = -1


@dataclass(frozen=True)
class EvalSet:
    name: str
    problems: list[Problem]
    prompts: list[Tokens]
    attempts: int  # for each problem and seed
    sampling: Sampling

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
        attempts = [
            Attempt(response.text, reward >= SUCCESS_REWARD, len(response.tokens), response.finished)
            for response, reward in zip(responses, rewards, strict=True)
        ]
        append_result(evaluation.path(folder), Result(problem.id, problem.problem, problem.answer, seed, attempts))

    missing = evaluation.missing(folder, seeds)
    sampled = samplers.sample([requests(*pair) for pair in missing])
    return [
        asyncio.ensure_future(keep(evaluation.problems[place], seed, responses))
        for (place, seed), responses in zip(missing, sampled, strict=True)
    ]
