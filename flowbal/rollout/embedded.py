"""A sampler on the transformers model itself, which starts in seconds. Meant for CPUs."""

import asyncio
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from flowbal.model.files import CPU_CACHE_BYTES, ModelFiles
from flowbal.model.loading import adapter_file_name, adapter_layers, add_adapter, load_model, switched_off
from flowbal.recipe.schema import Recipe
from flowbal.records import Request
from flowbal.rollout.decoding import Decoding
from flowbal.rollout.draw import draw
from flowbal.rollout.worker import Piece, SamplingEngine
from flowbal.sync.transport import WeightTarget

GATHER_SECONDS = 0.01  # a step's groups come in separate calls, and are best started together
REFILL_SHARE = 0.6  # admitting rows one by one would compute their common beginning, and copy the cache, for each


@dataclass
class Row:
    request: Request
    future: "asyncio.Future[Piece]"
    uniforms: Any  # one for each token, so that a draw does not depend on the other rows
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def close(self) -> None:
        self.future.set_result(Piece(self.tokens, self.logprobs))


class EmbeddedEngine(SamplingEngine, WeightTarget):
    def __init__(self, recipe: Recipe, files: ModelFiles, stop_ids: Collection[int], device: str) -> None:
        model = load_model(files.folder, recipe.model.dtype)
        if recipe.model.lora:
            add_adapter(model, recipe.model.lora)
        self.device = torch.device(device, 0) if device == "cuda" else torch.device(device)
        self.weights: dict[str, Tensor] = dict(model.to(self.device).requires_grad_(False).named_parameters())
        self.decoding, self.adapters = Decoding(model, files.shape), adapter_layers(model)
        self.stop_ids, self.max_rows = stop_ids, recipe.rollout.max_sequences
        self.max_cache_tokens = CPU_CACHE_BYTES // (files.shape.kv_values_per_token * model.dtype.itemsize)
        self.waiting: list[Row] = []
        self.rows: list[Row] = []
        self.full_rows = math.inf  # how many there were when one last had to be left waiting
        self.task: asyncio.Task[None] | None = None

    def generate(self, requests: list[Request]) -> list["asyncio.Future[Piece]"]:
        loop = asyncio.get_running_loop()
        rows = [
            Row(r, loop.create_future(), np.random.default_rng(r.seed).random(r.sampling.max_tokens)) for r in requests
        ]
        self.waiting = sorted(self.waiting + rows, key=lambda row: row.request.priority)
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self._run())
        return [row.future for row in rows]

    async def _run(self) -> None:
        await asyncio.sleep(GATHER_SECONDS)
        try:
            while self.waiting or self.rows:
                # One pass has the adapter on or off, so the rows of the other kind wait.
                reference = (self.rows or self.waiting)[0].request.reference
                with torch.inference_mode(), switched_off(self.adapters if reference else ()):
                    self._score(reference)
                    self._admit(reference)
                    if self.rows:
                        self._advance()
                await asyncio.sleep(0)  # lets requests and interruptions in between two tokens
        except Exception as error:
            for row in self.waiting + self.rows:
                row.future.set_exception(error)
            self.waiting, self.rows = [], []

    def _score(self, reference: bool) -> None:
        given = [
            (row, row.request.continuation)
            for row in self.waiting
            if row.request.continuation is not None and row.request.reference == reference
        ]
        scores = self.decoding.score([(row.request.prompt, tokens) for row, tokens in given])
        for (row, tokens), logprobs in zip(given, scores, strict=True):
            row.future.set_result(Piece(tokens.tolist(), logprobs.tolist()))
        if given:
            self.waiting = [row for row in self.waiting if not row.future.done()]

    def _admit(self, reference: bool) -> None:
        before = len(self.rows)
        if before > REFILL_SHARE * self.full_rows:
            return
        longest = max((_final_length(row) for row in self.rows), default=0) if self.waiting else 0
        while self.waiting and len(self.rows) < self.max_rows and self.waiting[0].request.reference == reference:
            longest = max(longest, _final_length(self.waiting[0]))
            if self.rows and longest * (len(self.rows) + 1) > self.max_cache_tokens:
                break
            self.rows.append(self.waiting.pop(0))
        self.full_rows = len(self.rows) if self.waiting else math.inf
        if len(self.rows) > before:
            self.decoding.add([row.request.prompt for row in self.rows[before:]])

    def _advance(self) -> None:
        rows = self.rows
        uniforms = torch.tensor([row.uniforms[len(row.tokens)] for row in rows], device=self.device)
        tokens, logprobs = draw(self.decoding.logits(), [row.request.sampling for row in rows], uniforms)
        self.decoding.newest = tokens.tolist()
        for i, token, logprob in reversed(list(zip(range(len(rows)), tokens.tolist(), logprobs.tolist(), strict=True))):
            row = rows[i]
            row.tokens.append(token)
            row.logprobs.append(logprob)
            sampling = row.request.sampling
            if token in self.stop_ids or token in sampling.stop_ids or len(row.tokens) == sampling.max_tokens:
                row.close()
                rows[i] = rows[-1]
                rows.pop()
                self.decoding.drop(i)

    async def interrupt(self) -> None:
        for row in self.rows + self.waiting:
            row.close()
        self.rows, self.waiting = [], []
        self.decoding.clear()

    async def receive(self, action: str, *arguments: Any) -> None:
        getattr(self, action)(*arguments)

    async def finish_update(self, adapter: bytes | None) -> None:
        if adapter is not None:
            tensors = safetensors.torch.load(adapter)
            self.sync_load([(name, tensors[adapter_file_name(name)]) for name in self.weights if ".lora_" in name])

    def sync_place(self) -> tuple[torch.device, int]:
        return self.device, 0

    def sync_load(self, tensors: list[tuple[str, Tensor]]) -> Iterable[str]:
        for name, tensor in tensors:
            self.decoding.linears.set_weight(self.weights[name], tensor)
        return [name for name, _ in tensors]

    def sync_end(self) -> Iterable[str]:
        return self.weights


def _final_length(row: Row) -> int:
    return len(row.request.prompt) + row.request.sampling.max_tokens
