"""Causal attention over a forest. Autograd sums a shared token's gradient over all that follow it."""

import math
from collections import defaultdict
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from flowbal.model.forest import Forest

TILE = 64
KEY_MULTIPLE = 64
# Plain matrix products are three times as fast as a CPU's fused attention, but their scores are kept for the backward
# pass. With a longer sequence they are computed again, so that memory does not grow with its length squared.
MAX_KEPT_KEYS = 1024
LONG_TILES = 4  # tiles that gather so many keys do so together


class PackedAttention:
    def __init__(self, forest: Forest, device: torch.device) -> None:
        self.forest, self.device = forest, device
        self.tokens, self.positions = (torch.from_numpy(row).to(device) for row in (forest.tokens, forest.positions))
        self._tiles: _Tiles | None = None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [tokens, heads, head_dim]; keys and values may have fewer heads."""
        if query.is_cuda and query.dtype == torch.bfloat16:
            from torch.nn.attention.varlen import varlen_attn

            # With fewer queries than keys, the causal window is counted from the lower right.
            seen, *bounds = self._branches
            key, value = key.index_select(0, seen), value.index_select(0, seen)
            return varlen_attn(query, key, value, *bounds, window_size=(-1, 0), enable_gqa=True)  # type: ignore
        if self._tiles is None:
            self._tiles = _Tiles(self.forest, query, key.shape[1])
        return self._tiles.attend(query, key, value)

    @cached_property
    def _branches(self) -> tuple[Any, ...]:
        """Each branch's keys; where its queries and its keys start; and the most of each."""
        paths, queries = zip(*self.forest.branches, strict=True)
        sides = queries, [len(path) for path in paths]
        starts = [torch.tensor([0, *accumulate(side)], dtype=torch.int32, device=self.device) for side in sides]
        return torch.from_numpy(np.concatenate(paths)).to(self.device), *starts, *map(max, sides)


class _Tiles:
    """Attention without a variable-length kernel: runs of queries of one size, batched by their number of keys.

    Tensors are taken as rows of (token, key head). The heads that share a key head become further rows of one product.
    """

    def __init__(self, forest: Forest, like: Tensor, kv_heads: int) -> None:
        reach = forest.reach
        self.reach, self.like = torch.from_numpy(reach).to(like.device), like.new_empty(0)
        self.kv_heads, self.shared = kv_heads, like.shape[1] // kv_heads
        widths: dict[tuple[int, int], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        long, start, is_long = [], 0, forest.positions.max() >= MAX_KEPT_KEYS
        while start < len(reach):
            earlier = np.flatnonzero(reach[:start] > start)
            queries = np.arange(start, min(start + TILE * (LONG_TILES if is_long else 1), len(reach)))
            keys, start = np.concatenate([earlier, queries]), start + len(queries)
            # A key from beyond the row's end is seen by no query.
            keys = np.pad(keys, (0, -len(keys) % KEY_MULTIPLE), constant_values=len(reach))
            if is_long:
                long.append([(queries, keys)])
            else:
                widths[len(queries), len(keys)].append((queries, keys))
        batches = [
            [torch.from_numpy(np.stack(side)).to(like.device) for side in zip(*tiles, strict=True)]
            for tiles in (*widths.values(), *long)
        ]
        kept, self.long = batches[: len(widths)], batches[len(widths) :]
        self.masks = [self._mask(*batch) for batch in kept]
        query_rows, key_rows = ([self._rows(batch[side]) for batch in batches] for side in (0, 1))
        self.query_sizes, self.key_sizes = list(map(len, query_rows)), list(map(len, key_rows[: len(kept)]))
        self.query_rows, self.key_rows = torch.cat(query_rows), torch.cat([self.reach[:0], *key_rows[: len(kept)]])
        self.order = self.query_rows.argsort()

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = key.flatten(0, 1), value.flatten(0, 1)
        queries = query.reshape(len(key), -1).index_select(0, self.query_rows).split(self.query_sizes)
        keys, values = (side.index_select(0, self.key_rows).split(self.key_sizes) for side in (key, value))
        attended = [_attend(*parts) for parts in zip(self.masks, queries, keys, values, strict=False)]
        for own, places in zip(queries[len(attended) :], self.long, strict=True):
            attended.append(checkpoint(self._attend_long, own, key, value, *places, use_reentrant=False))
        return torch.cat(attended).index_select(0, self.order).view(query.shape)

    def _attend_long(self, own: Tensor, key: Tensor, value: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        rows = self._rows(keys)
        return _attend(self._mask(queries, keys), own, key.index_select(0, rows), value.index_select(0, rows))

    def _rows(self, places: Tensor) -> Tensor:
        heads = torch.arange(self.kv_heads, device=places.device)[:, None]
        return (places.clamp(max=len(self.reach) - 1)[:, None] * self.kv_heads + heads).flatten()

    def _mask(self, queries: Tensor, keys: Tensor) -> Tensor:
        queries, keys = queries[:, :, None], keys[:, None]
        unseen = (keys > queries) | (self.reach[keys.clamp(max=len(self.reach) - 1)] <= queries)
        mask = self.like.new_zeros(unseen.shape).masked_fill_(unseen, -math.inf)
        return mask[:, None, :, None].expand(-1, self.kv_heads, -1, self.shared, -1).flatten(2, 3).flatten(0, 1)


def _attend(mask: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    dim = key.shape[-1]
    own, keys, values = (part.view(len(mask), -1, dim) for part in (query, key, value))
    return torch.baddbmm(mask, own, keys.mT, alpha=dim**-0.5).softmax(-1).bmm(values).view(query.shape)
