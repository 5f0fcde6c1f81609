"""One sampler replica, as the driver sees it. A response outlives any number of pauses and weight updates."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flowbal.model.files import ModelFiles
from flowbal.recipe.schema import Recipe
from flowbal.records import Limits, Request, Response
from flowbal.tasks.prompts import Prompter, derive_seed


@dataclass(frozen=True)
class Piece:
    """What an engine sampled for a request before it ended, or was interrupted."""

    tokens: Sequence[int]
    logprobs: Sequence[float]


class SamplingEngine:
    """Tokens in, tokens out. A piece ends with a stop token, at the length limit, or at an interruption.

    A given continuation comes back whole or not at all.
    """

    def generate(self, requests: list[Request]) -> list["asyncio.Future[Piece]"]:
        raise NotImplementedError

    async def start(self) -> None: ...
    async def interrupt(self) -> None: ...
    async def sleep(self) -> None: ...
    async def begin_update(self) -> None: ...
    async def receive(self, action: str, *arguments: Any) -> None: ...
    async def finish_update(self, adapter: bytes | None) -> None: ...


class Sampler:
    def __init__(self, recipe: Recipe, files: ModelFiles, limits: Limits, device: str, shared: bool) -> None:
        self.prompter = Prompter(files, recipe.model.thinking)
        self.engine: SamplingEngine
        if recipe.rollout.engine == "vllm":
            from flowbal.rollout.vllm_engine import VllmEngine

            self.engine = VllmEngine(recipe, files, limits, self.prompter.stop_ids, device, shared)
        else:
            from flowbal.rollout.embedded import EmbeddedEngine

            self.engine = EmbeddedEngine(recipe, files, self.prompter.stop_ids, device)
        self.version = -1
        self.running = asyncio.Event()  # a new sampler waits for its first weights
        self.pieces: set[asyncio.Future[Piece]] = set()

    async def start(self) -> None:
        await self.engine.start()
        await self.engine.interrupt()

    async def sample(self, requests: list[Request]) -> list[Response]:
        """Requests of one call enter the engine together."""
        sampled: list[list[tuple[Piece, int]]] = [[] for _ in requests]
        remaining = dict(enumerate(requests))
        while remaining:
            while not self.running.is_set():
                await self.running.wait()
            version, futures = self.version, self.engine.generate(list(remaining.values()))
            self.pieces.update(futures)
            try:
                pieces = await asyncio.gather(*futures)
            finally:
                self.pieces.difference_update(futures)
            for (i, request), piece in zip(list(remaining.items()), pieces, strict=True):
                sampled[i].append((piece, version))
                remaining[i] = rest = _rest(request, piece)
                if rest.sampling.max_tokens == 0 or (piece.tokens and self._ends(request, piece.tokens[-1])):
                    del remaining[i]
        return [self._join(*pair) for pair in zip(requests, sampled, strict=True)]

    async def pause(self, sleep: bool = False) -> None:
        """With `sleep`, the device's memory goes to the learner until the next update."""
        if self.running.is_set():
            self.running.clear()
            await self.engine.interrupt()
            await asyncio.gather(*self.pieces)
        if sleep:
            await self.engine.sleep()

    async def begin_update(self) -> None:
        await self.pause()
        await self.engine.begin_update()

    async def receive(self, action: str, *arguments: Any) -> None:
        await self.engine.receive(action, *arguments)

    async def finish_update(self, version: int, adapter: bytes | None) -> None:
        await self.engine.finish_update(adapter)
        self.version = version
        self.running.set()

    def _ends(self, request: Request, token: int) -> bool:
        return token in self.prompter.stop_ids or token in request.sampling.stop_ids

    def _join(self, request: Request, parts: list[tuple[Piece, int]]) -> Response:
        tokens = [token for piece, _ in parts for token in piece.tokens]
        spoken = tokens[:-1] if tokens[-1] in self.prompter.stop_ids else tokens
        return Response(
            tokens=np.array(tokens, np.int32),
            logprobs=np.concatenate([np.array(piece.logprobs, np.float32) for piece, _ in parts]),
            versions=np.concatenate([np.full(len(piece.tokens), version, np.int32) for piece, version in parts]),
            finished=self._ends(request, tokens[-1]),
            text=self.prompter.response_text(request.prompt, spoken),
        )


def _rest(request: Request, piece: Piece) -> Request:
    if not piece.tokens:
        return request
    return replace(
        request,
        prompt=np.concatenate([request.prompt, np.array(piece.tokens, np.int32)]),
        sampling=replace(request.sampling, max_tokens=request.sampling.max_tokens - len(piece.tokens)),
        seed=derive_seed(request.seed, len(piece.tokens)),  # the old seed would repeat its draws
    )
