"""Causal attention over a forest. Autograd sums a shared token's gradient over all that follow it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from flowbal.model.forest import Forest

MAX_KEPT_COPIES, MIN_PART_KEYS = 2, 1 << 15
TILE = 64
KEY_MULTIPLE = 64
# Plain matrix products are three times as fast as a CPU's fused attention, but their scores are kept for the backward
# pass. With a longer sequence they are computed again, so that memory does not grow with its length squared.
MAX_KEPT_KEYS = 1024
LONG_TILE = 256  # gathering so many keys pays only for more queries


class PackedAttention:
    def __init__(self, forest: Forest, device: torch.device) -> None:
        self.forest = forest
        self.tokens, self.positions = (torch.from_numpy(row).to(device) for row in (forest.tokens, forest.positions))
        self._plan: _Branches | _Tiles | None = None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [tokens, heads, head_dim]; keys and values may have fewer heads."""
        if self._plan is None:
            has_kernel = query.is_cuda and query.dtype == torch.bfloat16
            self._plan = _Branches(self.forest, query) if has_kernel else _Tiles(self.forest, query, key.shape[1])
        return self._plan.attend(query, key, value)


class _Branches:
    """Attention by the variable-length kernel, for which each branch gets a copy of all the keys that it sees.

    Many short branches on a long prompt would make those copies larger than all other activations. Then they are made
    a part at a time, and again for the backward pass.
    """

    def __init__(self, forest: Forest, like: Tensor) -> None:
        limit = max(MAX_KEPT_COPIES * len(forest.tokens), MIN_PART_KEYS)
        ends = np.cumsum([len(path) for path, _ in forest.branches])
        self.recomputes = ends[-1] > MAX_KEPT_COPIES * len(forest.tokens)
        self.parts, self.sizes = [], []
        for _, numbered in groupby(zip(forest.branches, ends, strict=True), key=lambda pair: (pair[1] - 1) // limit):
            paths, queries = zip(*(branch for branch, _ in numbered), strict=True)
            sides = queries, [len(path) for path in paths]
            starts = [torch.tensor([0, *accumulate(side)], dtype=torch.int32, device=like.device) for side in sides]
            self.parts.append((torch.from_numpy(np.concatenate(paths)).to(like.device), *starts, *map(max, sides)))
            self.sizes.append(sum(queries))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not self.recomputes:
            return _attend_branches(query, key, value, *self.parts[0])
        parts = zip(query.split(self.sizes), self.parts, strict=True)
        return torch.cat(
            [checkpoint(_attend_branches, own, key, value, *part, use_reentrant=False) for own, part in parts]
        )


def _attend_branches(query: Tensor, key: Tensor, value: Tensor, seen: Any, *bounds: Any) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # With fewer queries than keys, the causal window is counted from the lower right.
    key, value = key.index_select(0, seen), value.index_select(0, seen)
    return varlen_attn(query, key, value, *bounds, window_size=(-1, 0), enable_gqa=True)  # type: ignore


class _Tiles:
    """Attention without a variable-length kernel: runs of queries of one size, batched by their number of keys.

    Tensors are taken as rows of (token, key head). The heads that share a key head become further rows of one product.
    """

    def __init__(self, forest: Forest, like: Tensor, kv_heads: int) -> None:
        self.reach, self.like = torch.from_numpy(forest.reach).to(like.device), like.new_empty(0)
        self.kv_heads, self.shared = kv_heads, like.shape[1] // kv_heads
        self.is_long = forest.positions.max() >= MAX_KEPT_KEYS
        self.batches = [
            (queries.to(like.device), keys.to(like.device)) for queries, keys in _batch_tiles(forest, self.is_long)
        ]
        self.query_rows, self.query_sizes = self._joined([queries for queries, _ in self.batches])
        self.order = self.query_rows.argsort()
        if not self.is_long:  # all layers use the same
            self.masks = [self._mask(queries, keys) for queries, keys in self.batches]
            self.key_rows, self.key_sizes = self._joined([keys for _, keys in self.batches])

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = key.flatten(0, 1), value.flatten(0, 1)
        queries = query.reshape(len(key), -1).index_select(0, self.query_rows).split(self.query_sizes)
        if self.is_long:
            attended = [
                checkpoint(self._attend_long, own, key, value, *places, use_reentrant=False)
                for own, places in zip(queries, self.batches, strict=True)
            ]
        else:
            keys, values = (side.index_select(0, self.key_rows).split(self.key_sizes) for side in (key, value))
            attended = list(map(_attend, self.masks, queries, keys, values))
        return torch.cat(attended).index_select(0, self.order).view(query.shape)

    def _attend_long(self, own: Tensor, key: Tensor, value: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        rows = self._rows(keys)
        return _attend(self._mask(queries, keys), own, key.index_select(0, rows), value.index_select(0, rows))

    def _joined(self, places: list[Tensor]) -> tuple[Tensor, list[int]]:
        rows = list(map(self._rows, places))
        return torch.cat(rows), list(map(len, rows))

    def _rows(self, places: Tensor) -> Tensor:
        heads = torch.arange(self.kv_heads, device=places.device)[:, None]
        return (places.clamp(max=len(self.reach) - 1)[:, None] * self.kv_heads + heads).flatten()

    def _mask(self, queries: Tensor, keys: Tensor) -> Tensor:
        queries, keys = queries[:, :, None], keys[:, None]
        unseen = (keys > queries) | (self.reach[keys.clamp(max=len(self.reach) - 1)] <= queries)
        mask = self.like.new_zeros(unseen.shape).masked_fill_(unseen, -math.inf)
        return mask[:, None, :, None].expand(-1, self.kv_heads, -1, self.shared, -1).flatten(2, 3).flatten(0, 1)


def _batch_tiles(forest: Forest, is_long: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """For each batch of tiles, their queries' places and their keys'. A long forest's tiles each go alone."""
    batches: dict[object, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    total, size = len(forest.reach), LONG_TILE if is_long else TILE
    for start in range(0, total, size):
        queries = np.arange(start, min(start + size, total))
        keys = np.concatenate([np.flatnonzero(forest.reach[:start] > start), queries])
        keys = np.pad(keys, (0, -len(keys) % KEY_MULTIPLE), constant_values=total)  # which no query sees
        batches[start if is_long else (len(queries), len(keys))].append((queries, keys))
    for tiles in batches.values():
        queries, keys = map(np.stack, zip(*tiles, strict=True))
        yield torch.from_numpy(queries), torch.from_numpy(keys)


def _attend(mask: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    dim = key.shape[-1]
    own, keys, values = (part.view(len(mask), -1, dim) for part in (query, key, value))
    return torch.baddbmm(mask, own, keys.mT, alpha=dim**-0.5).softmax(-1).bmm(values).view(query.shape)
