"""Draws tokens from logits."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flowbal.records import Sampling

DRAW_BLOCK = 256
NUCLEUS_GUESS = 512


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
