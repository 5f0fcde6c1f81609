"""Lets many trajectories advance together.

An algorithm is a generator that yields queries and is sent their answers. `together` runs any number of them in
lockstep, so that the samplers get one batch a round, whose content does not depend on timing.
"""

import asyncio
import functools
import hashlib
import math
from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from flowbal.errors import InputError
from flowbal.records import Request, Response, Sampling, Tokens
from flowbal.rollout.pool import SamplerPool
from flowbal.tasks.prompts import Prompter

T = TypeVar("T")


class Query(NamedTuple):
    """With a `line`, asks for its summed log-prob. Otherwise asks the model to write one."""

    prompt: str
    line: str | None = None
    reference: bool = False
    sampling: Sampling = Sampling(1)
    seed: int = 0

    def key(self) -> str:
        return hashlib.blake2b(repr((self.prompt, self.line)).encode(), digest_size=12).hexdigest()


Asking = Generator[list[Query], list[Any], T]


def together(plans: Iterable[Asking[T]]) -> Asking[list[T]]:
    running = list(plans)
    results: list[Any] = [None] * len(running)
    answers: dict[int, Any] = dict.fromkeys(range(len(running)))
    while answers:
        asked = {}
        for number, own in answers.items():
            try:
                asked[number] = running[number].send(own)
            except StopIteration as stop:
                results[number] = stop.value
        if not asked:
            break
        replies = yield [query for queries in asked.values() for query in queries]
        flat = iter(replies)
        answers = {number: [next(flat) for _ in queries] for number, queries in asked.items()}
    return results


class Oracle:
    """Asks the samplers each distinct query once, so it must not outlive the weights that it is meant for."""

    def __init__(
        self, prompter: Prompter, samplers: SamplerPool, max_tokens: int, priority: int, known: Mapping[str, Any]
    ) -> None:
        """`known` has the reference's earlier answers, which hold for a whole run."""
        self.samplers, self.max_tokens, self.priority, self.known = samplers, max_tokens, priority, known
        self.prompt_tokens, self.line_tokens = functools.cache(prompter.plain), functools.cache(prompter.line)
        self.line_ends = frozenset(int(prompter.line(text)[-1]) for text in ("a", "a.", "a)", "a\n", "a.\n", "a)\n"))
        self.answers: dict[Query, Any] = {}
        self.responses: dict[Query, Response] = {}
        self.findings: dict[str, float | str] = {}

    async def run(self, plan: Asking[T]) -> T:
        answers: Any = None
        while True:
            try:
                queries = plan.send(answers)
            except StopIteration as stop:
                return stop.value
            await self._ask([query for query in dict.fromkeys(queries) if not self._knows(query)])
            answers = [self.answers[query] for query in queries]

    def _knows(self, query: Query) -> bool:
        if query.reference and query not in self.answers:
            with suppress(KeyError):
                self.answers[query] = self.known[query.key()]
        return query in self.answers

    async def _ask(self, queries: list[Query]) -> None:
        if not queries:
            return
        queries.sort(key=lambda query: (query.reference, query.prompt))  # prompts that begin alike share a replica
        size = math.ceil(len(queries) / self.samplers.replicas)
        jobs = [list(map(self._request, queries[start : start + size])) for start in range(0, len(queries), size)]
        responses = [response for job in await asyncio.gather(*self.samplers.sample(jobs)) for response in job]
        for query, response in zip(queries, responses, strict=True):
            answer = response.text.partition("\n")[0].strip() if query.line is None else float(response.logprobs.sum())
            self.answers[query], self.responses[query] = answer, response
            if query.reference:
                self.findings[query.key()] = answer

    def _request(self, query: Query) -> Request:
        prompt: Tokens = self.prompt_tokens(query.prompt)
        given = None if query.line is None else self.line_tokens(query.line)
        sampling = replace(query.sampling, stop_ids=self.line_ends) if given is None else Sampling(len(given))
        if len(prompt) + sampling.max_tokens >= self.max_tokens:
            raise InputError(f"rollout.max_prompt_tokens: a step's prompt has {len(prompt):,} tokens, too many")
        return Request(prompt, sampling, query.seed, self.priority, given, query.reference)
