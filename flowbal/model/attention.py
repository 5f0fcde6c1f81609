"""Causal attention over packed prefixes and continuations, with each prefix computed once."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

# On a CPU, plain matrix products are three times as fast as fused attention, but keep their scores for the backward
# pass. Past this many keys the memory matters more.
MAX_UNFUSED_KEYS = 1024
QUERY_BLOCK = 128

Layout = Sequence[tuple[int, Sequence[int]]]  # for each prefix, its length and its continuations' lengths


class PackedAttention:
    """Tokens lie in one row: a prefix, its continuations, the next prefix, and so on.

    Every segment attends to its prefix and to itself. Autograd sums the prefix's gradient over its continuations.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.lengths: list[int] = []
        self.visible: list[tuple[int, ...]] = []  # for each segment, the segments that it attends to
        for prefix_length, continuations in layout:
            prefix = len(self.lengths)
            self.lengths += [prefix_length, *continuations]
            self.visible += [(prefix,), *((prefix, own) for own in range(prefix + 1, len(self.lengths)))]
        spans = [torch.arange(start, end) for start, end in pairwise(accumulate(self.lengths, initial=0))]
        self.keys = [torch.cat([spans[segment] for segment in visible]) for visible in self.visible]
        sizes = [(length, len(keys)) for length, keys in zip(self.lengths, self.keys, strict=True) if length]
        self.positions = torch.cat([torch.arange(keys - length, keys) for length, keys in sizes]).to(device)
        self._masks: dict[int, Tensor] = {}
        if device.type == "cuda":
            self._key_index = torch.cat([keys for keys, n in zip(self.keys, self.lengths, strict=True) if n]).to(device)
            self._offsets = [
                torch.tensor([0, *accumulate(side)], dtype=torch.int32, device=device)
                for side in zip(*sizes, strict=True)
            ]
            self._longest = [max(side) for side in zip(*sizes, strict=True)]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [tokens, heads, head_dim]; keys and values may have fewer heads."""
        if query.is_cuda and query.dtype == torch.bfloat16:
            return self._flash(query, key, value)
        keys, values = key.split(self.lengths), value.split(self.lengths)
        attended = []
        for own, visible in zip(query.split(self.lengths), self.visible, strict=True):
            if len(own):
                seen_keys, seen_values = (torch.cat([side[i] for i in visible]) for side in (keys, values))
                attend = self._unfused if len(seen_keys) <= MAX_UNFUSED_KEYS else self._fused
                attended += attend(own, seen_keys, seen_values)
        return torch.cat(attended)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        # With fewer queries than keys, the causal window is counted from the lower right.
        seen = key.index_select(0, self._key_index), value.index_select(0, self._key_index)
        return varlen_attn(query, *seen, *self._offsets, *self._longest, window_size=(-1, 0), enable_gqa=True)  # type: ignore

    def _fused(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        # Blank queries stand in for the prefix, so that no mask of queries x keys is needed.
        earlier = len(key) - len(query)
        shared = query.shape[1] // key.shape[1]
        parts = F.pad(query, (0, 0, 0, 0, earlier, 0)), *(side.repeat_interleave(shared, 1) for side in (key, value))
        query, key, value = (part.transpose(0, 1)[None] for part in parts)
        return [F.scaled_dot_product_attention(query, key, value, is_causal=True)[0].transpose(0, 1)[earlier:]]

    def _unfused(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        _, kv_heads, dim = key.shape
        shared = query.shape[1] // kv_heads
        if shared not in self._masks:
            future = torch.full((MAX_UNFUSED_KEYS,) * 2, -math.inf, dtype=query.dtype, device=query.device).triu(1)
            self._masks[shared] = future.repeat_interleave(shared, 0)
        key, value = key.transpose(0, 1), value.transpose(0, 1)
        end, attended = key.shape[1] - len(query), []
        for block in query.split(QUERY_BLOCK):
            start, end = end, end + len(block)
            # The heads that share a key head become further rows of one product.
            rows = block.unflatten(1, (kv_heads, shared)).transpose(0, 1).flatten(1, 2)
            mask = self._masks[shared][start * shared : end * shared, :end]
            weights = torch.baddbmm(mask, rows, key[:, :end].mT, alpha=dim**-0.5).softmax(-1)
            attended.append(weights.bmm(value[:, :end]).unflatten(1, (-1, shared)).transpose(0, 1).flatten(1, 2))
        return attended
