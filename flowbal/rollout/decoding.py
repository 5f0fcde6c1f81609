"""The embedded sampler's tensor work: a cache with one row for each response, and the draw."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowbal.model.attention import PackedAttention
from flowbal.model.decoder import Decoder
from flowbal.model.files import Shape
from flowbal.records import Sampling

if TYPE_CHECKING:
    from flowbal.records import Tokens

PREFILL_TOKENS = 2048
CACHE_GROWTH_TOKENS = 32
DRAW_BLOCK = 256
NUCLEUS_GUESS = 512
TYPICAL_ROWS = 32


class PackedLinear(nn.Module):
    """A weight in oneDNN's own layout. With few rows, laying it out anew for each product takes a third of the time."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        self.pack(linear.weight)

    def pack(self, weight: Tensor) -> None:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)

    def forward(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, self.packed, self.bias, "none", [], "")


class Decoding:
    """Rows that each wait for their next token."""

    def __init__(self, model: Any, shape: Shape) -> None:
        self.packed: dict[Tensor, PackedLinear] = {}
        self.embedding = model.get_input_embeddings().weight
        on_cpu = self.embedding.device.type == "cpu"
        if on_cpu and model.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            for name, module in list(model.named_modules()):
                if isinstance(module, nn.Linear) and ".lora_" not in name:
                    model.set_submodule(name, self.packed.setdefault(module.weight, PackedLinear(module)))
                    self._forget_plain(module.weight)
        self.decoder, self.head, self.shape = Decoder(model), model.lm_head, shape
        self.clear()

    def set_weight(self, weight: Tensor, values: Tensor) -> None:
        if weight in self.packed:
            self.packed[weight].pack(values)
        if weight.numel():
            weight.copy_(values)

    def _forget_plain(self, weight: Tensor) -> None:
        if weight is not self.embedding:
            weight.data = weight.new_empty(0)

    def clear(self) -> None:
        shape = self.shape
        self.cache = self.embedding.new_zeros(shape.layers, 2, 0, shape.kv_heads, 0, shape.head_dim)
        self.cached: list[int] = []  # for each row, its tokens in the cache
        self.newest: list[int] = []  # for each row, the token after those

    def add(self, prompts: Sequence["Tokens"]) -> None:
        """Equal prompts are computed once, and so is a beginning that all have in common."""
        rows_of: dict[bytes, list[int]] = {}
        for prompt in prompts:
            rows_of.setdefault(prompt[:-1].tobytes(), []).append(len(self.cached))
            self.cached.append(len(prompt) - 1)
            self.newest.append(int(prompt[-1]))
        self._reserve()
        batch: list[tuple[list[int], list[int]]] = []
        for text, rows in rows_of.items():
            if text:
                batch.append((np.frombuffer(text, np.int32).tolist(), rows))
            if sum(len(tokens) for tokens, _ in batch) >= PREFILL_TOKENS:
                self._prefill(batch)
                batch = []
        if batch:
            self._prefill(batch)

    def _prefill(self, batch: list[tuple[list[int], list[int]]]) -> None:
        device = self.cache.device
        columns = zip(*(tokens for tokens, _ in batch), strict=False)
        common = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        rests = [tokens[len(common) :] for tokens, _ in batch]
        attention = PackedAttention([(len(common), [len(rest) for rest in rests])], device)
        copies = [(row, keys) for (_, rows), keys in zip(batch, attention.keys[1:], strict=True) for row in rows]
        sources = torch.cat([keys for _, keys in copies]).to(device)
        rows = torch.cat([torch.full_like(keys, row) for row, keys in copies]).to(device)
        places = attention.positions[sources]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self.cache[layer, 0][rows, :, places] = key[sources]
            self.cache[layer, 1][rows, :, places] = value[sources]
            return attention(layer, query, key, value)

        tokens = torch.tensor([token for part in (common, *rests) for token in part], device=device)
        self.decoder(tokens, attention.positions, attend)

    def logits(self) -> Tensor:
        """Reads each row's newest token. Returns [rows, vocabulary]."""
        self._reserve()
        device, count, shape = self.cache.device, len(self.cached), self.shape
        places, rows = torch.tensor(self.cached, device=device), torch.arange(count, device=device)
        # A slice along the length would be copied for every product, so the whole cache is read, and kept tight.
        unwritten = torch.arange(self.cache.shape[4], device=device) > places.repeat_interleave(shape.kv_heads)[:, None]
        mask = self.cache.new_zeros(unwritten.shape).masked_fill_(unwritten, -math.inf)[:, None]
        keys, values = (side.unbind() for side in self.cache[:, :, :count].unbind(1))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys[layer][rows, :, places] = key
            values[layer][rows, :, places] = value
            # The heads that share a key head pose as its queries, so the cache is read once.
            queries = query.reshape(len(mask), -1, shape.head_dim)
            scores = torch.baddbmm(mask, queries, keys[layer].flatten(0, 1).mT, alpha=shape.head_dim**-0.5)
            return scores.softmax(-1).bmm(values[layer].flatten(0, 1)).view(query.shape)

        return self.head(self.decoder(torch.tensor(self.newest, device=device), places, attend))

    def append(self, tokens: Tensor) -> None:
        self.cached = [length + 1 for length in self.cached]
        self.newest = tokens.tolist()

    def drop(self, row: int) -> None:
        """The last row takes its place."""
        length, newest = self.cached.pop(), self.newest.pop()
        if row < len(self.cached):
            self.cached[row], self.newest[row] = length, newest
            self.cache[:, :, row, :, :length] = self.cache[:, :, len(self.cached), :, :length]

    def _reserve(self) -> None:
        old, rows, length = self.cache, len(self.cached), max(self.cached) + 1
        length += -length % CACHE_GROWTH_TOKENS
        if rows > old.shape[2] or length != old.shape[4]:
            kept_rows, kept = min(rows, old.shape[2]), min(length, old.shape[4])
            self.cache = old.new_empty(*old.shape[:2], rows, old.shape[3], length, old.shape[5])
            self.cache[:, :, :kept_rows, :, :kept] = old[:, :, :rows, :, :kept]
            self.cache[:, :, :kept_rows, :, kept:] = self.cache[:, :, kept_rows:] = 0


def draw(logits: Tensor, settings: Sequence[Sampling], uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """One token for each row, by inverting its distribution at a number from [0, 1); and the token's log-prob."""
    temperatures = torch.tensor([[sampling.temperature or 1.0] for sampling in settings], device=logits.device)
    weights = (logits / temperatures).softmax(-1)
    for sampling in set(settings):
        if sampling.temperature == 0 or sampling.top_k or sampling.top_p < 1:
            rows = [row for row, own in enumerate(settings) if own == sampling]
            weights[rows] = _likeliest(weights[rows], sampling)
    # First a block of the vocabulary, then a token in it: a running sum over all tokens would be slower and rougher.
    blocks = F.pad(weights, (0, -weights.shape[1] % DRAW_BLOCK)).unflatten(1, (-1, DRAW_BLOCK))
    masses, rows_index = blocks.sum(-1), torch.arange(len(weights), device=logits.device)
    block, uniforms = _invert(masses, uniforms)
    tokens = block * DRAW_BLOCK + _invert(blocks[rows_index, block], uniforms)[0]
    return tokens, (weights[rows_index, tokens] / masses.sum(-1)).log()


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The column in which each number falls, and where in that column, from 0 to 1."""
    edges = F.pad(weights.double().cumsum(-1), (1, 0))
    points = uniforms.clamp(max=1 - 1e-12)[:, None] * edges[:, -1:]
    column = torch.searchsorted(edges, points, right=True) - 1
    low, high = edges.gather(1, column), edges.gather(1, column + 1)
    return column[:, 0], ((points - low) / (high - low))[:, 0]


def _likeliest(weights: Tensor, sampling: Sampling) -> Tensor:
    """Top-k first, then top-p of what is left, as in vLLM."""
    vocabulary = weights.shape[1]
    top_k = 1 if sampling.temperature == 0 else sampling.top_k
    top = weights.topk(min(top_k or NUCLEUS_GUESS, vocabulary))
    if not top_k and (top.values.sum(-1) < sampling.top_p).any():
        top = weights.topk(vocabulary)
    nucleus = sampling.top_p * (top.values.sum(-1, keepdim=True) if top_k else 1)
    kept = top.values.cumsum(-1) - top.values < nucleus
    return torch.zeros_like(weights).scatter_(1, top.indices, top.values * kept)
