"""Deals prefixes and their continuations to ranks and micro-batches, and lays a micro-batch out in one row."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from flowbal.model.attention import PackedAttention
from flowbal.model.files import Shape
from flowbal.model.forest import ROW_MULTIPLE, Forest, common_length
from flowbal.records import Tokens

Key = tuple[int, int]  # a group's index, and a response's index in it
FILLER = (-1, 0)


@dataclass(frozen=True)
class Bundle:
    prefix: Tokens
    continuations: dict[Key, Tokens]
    contexts: dict[Key, Tokens] = field(default_factory=dict)  # for continuations that follow something else

    def context(self, key: Key) -> Tokens:
        return self.contexts.get(key, self.prefix)

    def unscored(self) -> Iterator[tuple[Key, int]]:
        """For each continuation, the tokens of its context that the one before has not brought along."""
        previous = self.prefix[:0]
        for key in self.continuations:
            context = self.context(key)
            yield key, 0 if context is previous else len(context) - common_length(previous, context)
            previous = context

    @cached_property
    def tokens(self) -> int:
        return sum(new + len(self.continuations[key]) for key, new in self.unscored())

    def flop(self, shape: Shape) -> float:
        return sum(
            shape.forward_flop(new, len(self.context(key)) - new, scored=False)
            + shape.forward_flop(len(self.continuations[key]), len(self.context(key)))
            for key, new in self.unscored()
        )


Round = list[list[Bundle]]  # a micro-batch for each rank


def filler(prefix_tokens: int = 2, continuation_tokens: int = 2) -> Bundle:
    """Belongs to no group. Under ZeRO every pass is a collective, so a rank without work runs this."""
    return Bundle(np.zeros(prefix_tokens, np.int32), {FILLER: np.zeros(continuation_tokens, np.int32)})


def schedule(bundles: Sequence[Bundle], ranks: int, max_tokens: int, shape: Shape) -> list[Round]:
    """A round's micro-batches have about equal FLOP. Every rank works out the same schedule."""
    total = sum(bundle.tokens for bundle in bundles)
    if not total:
        return []
    count = ranks * math.ceil(total / (ranks * max_tokens))
    pieces = [piece for bundle in bundles for piece in _split(bundle, max_tokens, math.ceil(total / count))]
    batches: list[list[Bundle]] = [[] for _ in range(count)]
    tokens, flop = np.zeros(count), np.zeros(count)
    for cost, piece in sorted(((piece.flop(shape), piece) for piece in pieces), key=lambda pair: -pair[0]):
        full = (tokens > 0) & (tokens + piece.tokens > max_tokens)
        if full.all():
            batches += [[] for _ in range(ranks)]
            tokens, flop, full = np.pad(tokens, (0, ranks)), np.pad(flop, (0, ranks)), np.pad(full, (0, ranks))
        lightest = int(np.where(full, np.inf, flop).argmin())
        batches[lightest].append(piece)
        tokens[lightest] += piece.tokens
        flop[lightest] += cost
    # Ranks wait for each other in every round, so micro-batches of like cost go together.
    ordered = [batches[i] for i in np.argsort(-flop, kind="stable")]
    return [ordered[start : start + ranks] for start in range(0, len(ordered), ranks) if ordered[start]]


def _split(bundle: Bundle, max_tokens: int, fair_share: int) -> Iterator[Bundle]:
    """Each piece pays for the prefix again, so there are as few as memory and balance allow."""
    piece: dict[Key, Tokens] = {}
    size = 0
    for key, new in bundle.unscored():
        tokens = bundle.continuations[key]
        if piece and (size + new + len(tokens) > max_tokens or size + (new + len(tokens)) // 2 > fair_share):
            yield replace(bundle, continuations=piece)
            piece, size, new = {}, 0, len(bundle.context(key))
        piece[key] = tokens
        size += new + len(tokens)
    yield replace(bundle, continuations=piece)


class Batch:
    """A micro-batch on the device. A continuation's last token is only ever a target, so it is not an input."""

    def __init__(self, bundles: Sequence[Bundle], device: torch.device) -> None:
        self.keys = [key for bundle in bundles for key in bundle.continuations]
        pairs = [(bundle.context(key), tokens) for bundle in bundles for key, tokens in bundle.continuations.items()]
        self.lengths = [len(tokens) for _, tokens in pairs]
        forest = Forest([np.concatenate([context, tokens[:-1]]) for context, tokens in pairs])
        self.attention = PackedAttention(forest, device)
        self.contexts = [path[: len(context)] for path, (context, _) in zip(forest.paths, pairs, strict=True)]
        sources = [path[-length:] for path, length in zip(forest.paths, self.lengths, strict=True)]
        self.targets, self.sources = (
            pad_rows(torch.from_numpy(np.concatenate(parts, dtype=np.int64))).to(device)
            for parts in ([tokens for _, tokens in pairs], sources)
        )

    def by_key(self, values: torch.Tensor) -> dict[Key, torch.Tensor]:
        """Cuts a tensor with one row for each target into continuations."""
        *parts, _ = values.split([*self.lengths, len(values) - sum(self.lengths)])
        return dict(zip(self.keys, parts, strict=True))


def pad_rows(rows: torch.Tensor) -> torch.Tensor:
    return torch.cat([rows, rows.new_zeros(-len(rows) % ROW_MULTIPLE, *rows.shape[1:])])
