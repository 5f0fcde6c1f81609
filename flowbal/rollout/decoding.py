"""The embedded sampler's passes: prompts, the next token of every response, and given continuations."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowbal.model.attention import PackedAttention
from flowbal.model.decoder import Decoder
from flowbal.model.files import Shape
from flowbal.model.forest import Forest, common_length
from flowbal.records import Tokens
from flowbal.rollout.cache import Cache
from flowbal.rollout.linears import PackedLinears

PREFILL_TOKENS = 2048
SCORED_ROWS = 64


class Decoding:
    """Rows that each wait for their next token."""

    def __init__(self, model: Any, shape: Shape) -> None:
        self.embedding, self.shape = model.get_input_embeddings().weight, shape
        self.linears = PackedLinears(self.embedding)
        self.decoder, self.head = Decoder(model, join=self.linears.join), self.linears.join(model.lm_head)
        self.clear()

    def clear(self) -> None:
        self.cache = Cache(self.shape, self.embedding)
        self.newest: list[int] = []  # for each row, the token after those in the cache

    def add(self, prompts: Sequence[Tokens]) -> None:
        shelf, distinct = self.cache.prompts, {prompt.tobytes(): prompt[:-1] for prompt in prompts}
        places = {text: place for place, text in enumerate(distinct, len(shelf.lengths))}
        self.cache.owners += [places[prompt.tobytes()] for prompt in prompts]
        self.cache.responses.lengths += [0] * len(prompts)
        self.newest += [int(prompt[-1]) for prompt in prompts]
        shelf.lengths += map(len, distinct.values())
        shelf.reserve()
        for numbers, forest in _forests(list(distinct.values())):
            self._prefill(min(places.values()) + np.array(numbers), forest)

    def _prefill(self, rows: np.ndarray, forest: Forest) -> None:
        attention, stored = PackedAttention(forest, self.embedding.device), self.cache.prompts.values
        sources, owners = np.concatenate(forest.paths), rows.repeat([len(path) for path in forest.paths])

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            stored[layer][:, owners, :, forest.positions[sources]] = torch.stack([key, value], 1)[sources]
            return attention(layer, query, key, value)

        self.decoder(attention.tokens, attention.positions, attend)

    def logits(self) -> Tensor:
        """Reads each row's newest token. Returns [rows, vocabulary]."""
        tokens = torch.tensor(self.newest, device=self.embedding.device)
        return self.head(self.decoder(tokens, *self.cache.advance()))[0]

    def drop(self, row: int) -> None:
        """The last row takes its place."""
        self.newest[row] = self.newest[-1]
        self.newest.pop()
        self.cache.drop(row)

    def score(self, pairs: Sequence[tuple[Tokens, Tokens]]) -> list[np.ndarray]:
        """For each context and continuation, the log-probs of the continuation's tokens."""
        scores: dict[int, np.ndarray] = {}
        for numbers, forest in _forests([np.concatenate(pair)[:-1] for pair in pairs]):
            attention, targets = PackedAttention(forest, self.embedding.device), [pairs[i][1] for i in numbers]
            hidden = self.decoder(attention.tokens, attention.positions, attention)
            sources = np.concatenate([path[-len(own) :] for path, own in zip(forest.paths, targets, strict=True)])
            distinct, rows = np.unique(sources, return_inverse=True)
            ids, logprobs = np.concatenate(targets, dtype=np.int64), np.empty(len(sources), np.float32)
            for start in range(0, len(distinct), SCORED_ROWS):
                chunk = self.head(hidden[distinct[start : start + SCORED_ROWS]])[0].float().log_softmax(-1)
                here = (start <= rows) & (rows < start + SCORED_ROWS)
                logprobs[here] = chunk[rows[here] - start, ids[here]].cpu().numpy()
            scores.update(zip(numbers, np.split(logprobs, np.cumsum(list(map(len, targets)))[:-1]), strict=True))
        return [scores[number] for number in range(len(pairs))]


def _forests(sequences: Sequence[Tokens]) -> Iterator[tuple[list[int], Forest]]:
    """The sequences' numbers and their forest, a pass at a time. Those that begin alike share a pass."""
    waiting = sorted((i for i, tokens in enumerate(sequences) if len(tokens)), key=lambda i: sequences[i].tobytes())
    batch, size = list[int](), 0
    for number in waiting:
        size += len(sequences[number]) - (common_length(sequences[batch[-1]], sequences[number]) if batch else 0)
        batch.append(number)
        if size >= PREFILL_TOKENS + len(sequences[number]) or number == waiting[-1]:
            yield batch, Forest([sequences[i] for i in batch])
            batch, size = [], 0
