"""Deals prefixes and their continuations to ranks and micro-batches, and lays a micro-batch out in one row."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from flowbal.model.attention import PackedAttention
from flowbal.model.files import Shape

if TYPE_CHECKING:
    from flowbal.records import Tokens

Key = tuple[int, int]  # a group's index, and a response's index in it
ROW_MULTIPLE = 32  # matrix products on a CPU are half again as fast when no tile is left ragged


@dataclass(frozen=True)
class Bundle:
    prefix: "Tokens"
    continuations: dict[Key, "Tokens"]

    @property
    def tokens(self) -> int:
        return len(self.prefix) + sum(map(len, self.continuations.values()))

    def flop(self, shape: Shape) -> float:
        own = sum(shape.forward_flop(len(tokens), len(self.prefix)) for tokens in self.continuations.values())
        return own + shape.forward_flop(len(self.prefix), scored=False)


def filler(prefix_tokens: int = 2, continuation_tokens: int = 2) -> Bundle:
    """Belongs to no group. Under ZeRO every pass is a collective, so a rank without work runs this."""
    return Bundle(np.zeros(prefix_tokens, np.int32), {(-1, 0): np.zeros(continuation_tokens, np.int32)})


def schedule(bundles: Sequence[Bundle], ranks: int, max_tokens: int, shape: Shape) -> list[list[list[Bundle]]]:
    """Rounds of one micro-batch for each rank, of about equal FLOP. Every rank works out the same schedule."""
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
    size = len(bundle.prefix)
    for key, tokens in bundle.continuations.items():
        if piece and (size + len(tokens) > max_tokens or size + len(tokens) // 2 > fair_share):
            yield Bundle(bundle.prefix, piece)
            piece, size = {}, len(bundle.prefix)
        piece[key] = tokens
        size += len(tokens)
    yield Bundle(bundle.prefix, piece)


class Batch:
    """A micro-batch on the device. A continuation's last token is only ever a target, so it is not an input."""

    def __init__(self, bundles: Sequence[Bundle], device: torch.device) -> None:
        self.keys: list[Key] = []
        self.lengths: list[int] = []
        self.prefix_of: list[int] = []  # for each continuation
        self.prefixes: list[slice] = []
        inputs, sources, targets, end = [], [], [], 0
        for bundle in bundles:
            self.prefixes.append(slice(end, end + len(bundle.prefix)))
            inputs.append(bundle.prefix)
            end += len(bundle.prefix)
            for key, tokens in bundle.continuations.items():
                self.keys.append(key)
                self.lengths.append(len(tokens))
                self.prefix_of.append(len(self.prefixes) - 1)
                inputs.append(tokens[:-1])
                targets.append(tokens)
                sources += [np.array([self.prefixes[-1].stop - 1]), np.arange(end, end + len(tokens) - 1)]
                end += len(tokens) - 1
        layout = [(len(b.prefix), [len(tokens) - 1 for tokens in b.continuations.values()]) for b in bundles]
        if blanks := -end % ROW_MULTIPLE:
            layout.append((blanks, []))
        self.attention = PackedAttention(layout, device)
        self.tokens, self.targets, self.sources = (
            pad_rows(torch.from_numpy(np.concatenate(parts, dtype=np.int64))).to(device)
            for parts in (inputs, targets, sources)
        )

    def by_key(self, values: torch.Tensor) -> dict[Key, torch.Tensor]:
        """Cuts a tensor with one row for each target into continuations."""
        *parts, _ = values.split([*self.lengths, len(values) - sum(self.lengths)])
        return dict(zip(self.keys, parts, strict=True))


def pad_rows(rows: torch.Tensor) -> torch.Tensor:
    return torch.cat([rows, rows.new_zeros(-len(rows) % ROW_MULTIPLE, *rows.shape[1:])])
