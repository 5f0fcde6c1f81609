"""Causal attention over packed prefixes and continuations, with each prefix computed once."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

# On a CPU, plain matrix products are three times as fast as fused attention, but keep their scores for the backward
# pass. Past this many keys the memory matters more.
MAX_UNFUSED_KEYS = 1024
TILE = 64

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
        self._tiles: _Tiles | None = None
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
        if self._tiles is None:
            self._tiles = _Tiles(self.keys, self.lengths, query, key.shape[1])
        return self._tiles.attend(query, key, value)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        # With fewer queries than keys, the causal window is counted from the lower right.
        seen = key.index_select(0, self._key_index), value.index_select(0, self._key_index)
        return varlen_attn(query, *seen, *self._offsets, *self._longest, window_size=(-1, 0), enable_gqa=True)  # type: ignore


class _Tiles:
    """Attention without a variable-length kernel: queries in tiles of one size, batched by their number of keys.

    Tensors are taken as rows of (token, key head). The heads that share a key head become further rows of one product.
    """

    def __init__(self, keys: list[Tensor], lengths: list[int], like: Tensor, kv_heads: int) -> None:
        tile = min(TILE, 2 ** math.ceil(math.log2(sum(lengths) / len(lengths) + 1)))
        buckets: dict[int, list[tuple[Tensor, int]]] = defaultdict(list)  # keys seen, and how many are queries too
        self.long: list[tuple[Tensor, int]] = []
        for seen, length in zip(keys, lengths, strict=True):
            if length and len(seen) > MAX_UNFUSED_KEYS:
                self.long.append((seen.to(like.device), length))
                continue
            for start in range(len(seen) - length, len(seen), tile):
                end = min(start + tile, len(seen))
                buckets[end + -end % TILE].append((seen[:end], end - start))
        self.masks: list[Tensor] = []
        query_rows, key_rows, real = [], [], []
        heads, shared = torch.arange(kv_heads)[:, None], like.shape[1] // kv_heads
        for width, tiles in buckets.items():
            seen = torch.stack([F.pad(own, (0, width - len(own))) for own, _ in tiles])
            ends, counts = torch.tensor([[len(own), count] for own, count in tiles]).T[:, :, None]
            places = torch.minimum(ends - counts + torch.arange(tile), ends - 1)  # a short tile repeats its last query
            query_rows.append((seen.gather(1, places)[:, None] * kv_heads + heads).flatten())
            key_rows.append((seen[:, None] * kv_heads + heads).flatten())
            real.append((torch.arange(tile) < counts).repeat_interleave(kv_heads, 0).flatten())
            future = torch.arange(width) > places.repeat_interleave(kv_heads, 0).repeat_interleave(shared, 1)[..., None]
            self.masks.append(like.new_zeros(future.shape).masked_fill_(future.to(like.device), -math.inf))
        self.query_sizes, self.key_sizes = list(map(len, query_rows)), list(map(len, key_rows))
        tiled = len(query_rows)
        for seen, length in self.long:
            query_rows.append((seen[-length:, None].cpu() * kv_heads + heads.T).flatten())
            real.append(torch.ones(length * kv_heads, dtype=torch.bool))
        computed, wanted = torch.cat(query_rows), torch.cat(real).nonzero()[:, 0]
        self.order = wanted[computed[wanted].argsort()].to(like.device)
        if tiled:
            self.query_rows, self.key_rows = (
                torch.cat(rows[:tiled]).to(like.device) for rows in (query_rows, key_rows)
            )

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, dim = key.shape[0] * key.shape[1], key.shape[2]
        attended = []
        if self.masks:
            queries = query.reshape(rows, -1).index_select(0, self.query_rows).split(self.query_sizes)
            keys, values = (side.reshape(rows, dim).index_select(0, self.key_rows) for side in (key, value))
            for mask, *parts in zip(
                self.masks, queries, keys.split(self.key_sizes), values.split(self.key_sizes), strict=True
            ):
                own, seen_keys, seen_values = (part.view(len(mask), -1, dim) for part in parts)
                weights = torch.baddbmm(mask, own, seen_keys.mT, alpha=dim**-0.5).softmax(-1)
                attended.append(weights.bmm(seen_values).view(parts[0].shape))
        for seen, length in self.long:
            attended.append(_fused(query[seen[-length:]], key[seen], value[seen]).reshape(length * key.shape[1], -1))
        return torch.cat(attended).index_select(0, self.order).view(query.shape)


def _fused(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    # Blank queries stand in for the prefix, so that no mask of queries x keys is needed.
    earlier, shared = len(key) - len(query), query.shape[1] // key.shape[1]
    parts = F.pad(query, (0, 0, 0, 0, earlier, 0)), *(side.repeat_interleave(shared, 1) for side in (key, value))
    query, key, value = (part.transpose(0, 1)[None] for part in parts)
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)[0].transpose(0, 1)[earlier:]
