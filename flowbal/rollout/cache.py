"""Keys and values of the embedded sampler: one copy for each prompt, and one row for each response."""

import math

import numpy as np
import torch
from torch import Tensor

from flowbal.model.decoder import Attend
from flowbal.model.files import Shape

GROWTH_TOKENS = 16


class Shelf:
    """Sequences of keys and values. A slice along the length would be copied for every product, so it is kept tight."""

    def __init__(self, shape: Shape, like: Tensor) -> None:
        self.values = like.new_zeros(shape.layers, 2, 0, shape.kv_heads, 0, shape.head_dim)
        self.lengths: list[int] = []

    def reserve(self) -> None:
        old, rows, length = self.values, len(self.lengths), max(1, *self.lengths)
        length += -length % max(GROWTH_TOKENS, 2 ** (length.bit_length() - 4))
        if rows > old.shape[2] or length != old.shape[4]:
            kept_rows, kept = min(rows, old.shape[2]), min(length, old.shape[4])
            self.values = old.new_empty(*old.shape[:2], rows, old.shape[3], length, old.shape[5])
            self.values[:, :, :kept_rows, :, :kept] = old[:, :, :rows, :, :kept]
            self.values[:, :, :kept_rows, :, kept:] = self.values[:, :, kept_rows:] = 0

    def drop(self, row: int) -> None:
        """The last row takes its place."""
        length = self.lengths.pop()
        if row < len(self.lengths):
            self.lengths[row] = length
            self.values[:, :, row, :, :length] = self.values[:, :, len(self.lengths), :, :length]

    def read(self) -> tuple[Tensor, tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The mask, and each layer's transposed keys and values, with a matrix for each row and key head."""
        used = self.values[:, :, : len(self.lengths)]
        ends = torch.tensor(self.lengths, device=used.device).repeat_interleave(used.shape[3])
        unwritten = torch.arange(used.shape[4], device=used.device) >= ends[:, None, None]
        keys, values = used.flatten(2, 3).unbind(1)
        return used.new_zeros(unwritten.shape).masked_fill_(unwritten, -math.inf), keys.mT.unbind(), values.unbind()


class Cache:
    def __init__(self, shape: Shape, like: Tensor) -> None:
        self.prompts, self.responses = Shelf(shape, like), Shelf(shape, like)
        self.owners: list[int] = []  # for each response, its prompt
        self.kv_heads, self.dim, self.device = shape.kv_heads, shape.head_dim, like.device

    def drop(self, row: int) -> None:
        owner, self.owners[row] = self.owners[row], self.owners[-1]
        self.owners.pop()
        self.responses.drop(row)
        if owner not in self.owners:
            self.prompts.drop(owner)
            self.owners = [owner if own == len(self.prompts.lengths) else own for own in self.owners]

    def advance(self) -> tuple[Tensor, Attend]:
        """Makes room for one more token in each row. Returns their positions, and the attention that stores them."""
        places = torch.tensor(self.responses.lengths, device=self.device)
        self.responses.lengths = [length + 1 for length in self.responses.lengths]
        self.responses.reserve()
        stored, rows = self.responses.values, torch.arange(len(places), device=self.device)
        prompt_mask, prompt_keys, prompt_values = self.prompts.read()
        mask, keys, values = self.responses.read()
        (to_prompts, back), scale = self._seating(), self.dim**-0.5

        def by_prompt(own: Tensor) -> Tensor:
            return own.index_select(0, to_prompts).view(len(prompt_mask), -1, own.shape[2])

        def by_row(shared: Tensor) -> Tensor:
            return shared.view(len(to_prompts), -1, shared.shape[2]).index_select(0, back)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            stored[layer][:, rows, :, places] = torch.stack([key, value], 1)
            # The heads that share a key head, and the rows that share a prompt, pose as its queries: it is read once.
            queries = query.reshape(len(mask), -1, self.dim)
            early = by_row(torch.baddbmm(prompt_mask, by_prompt(queries), prompt_keys[layer], alpha=scale))
            late = torch.baddbmm(mask, queries, keys[layer], alpha=scale)
            early, late = torch.cat([early, late], 2).softmax(2).split_with_sizes([early.shape[2], late.shape[2]], 2)
            return by_row(by_prompt(early).bmm(prompt_values[layer])).baddbmm_(late, values[layer]).view(query.shape)

        return places + torch.tensor(self.prompts.lengths, device=self.device)[self.owners], attend

    def _seating(self) -> tuple[Tensor, Tensor]:
        """From (row, key head) to (prompt, key head, seat) and back. Empty seats repeat the first row."""
        owners, heads = np.array(self.owners)[:, None], np.arange(self.kv_heads)
        seats = np.tril(owners == owners.T, -1).sum(1, keepdims=True)
        back = ((owners * self.kv_heads + heads) * (seats.max() + 1) + seats).flatten()
        there = np.zeros(len(self.prompts.lengths) * self.kv_heads * (seats.max() + 1), np.int64)
        there[back] = np.arange(len(back))
        return torch.from_numpy(there).to(self.device), torch.from_numpy(back).to(self.device)
