"""Runs a transformers model's layers on one row of tokens, with the caller's attention.

Attention is the only part that depends on how the tokens are arranged. The parts before and after it see just a number
of tokens, so they compile once for all layers and all lengths.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # layer number, query, key, value


@functools.cache
def compiled(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    """`function`, compiled for any size of the first dimension of its tensor arguments."""
    if not enabled:
        return function
    # That kind of reduction would compile again whenever the number of tokens crosses one of its thresholds.
    options = {"triton.mix_order_reduction": False}
    fast = torch.compile(function, dynamic=False, fullgraph=True, recompile_limit=64, options=options)  # type: ignore

    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return fast(*arguments)

    return call


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    return torch.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)  # one call instead of eight


def _before_attention(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    attention, hidden = layer.self_attn, _norm(layer.input_layernorm, hidden)
    query, key, value = (
        project(hidden).unflatten(1, (-1, attention.head_dim))
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = _norm(attention.q_norm, query), _norm(attention.k_norm, key)
    half = attention.head_dim // 2
    return *(torch.addcmul(part * cos, part.roll(half, -1), sin) for part in (query, key)), value


def _after_attention(layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + layer.self_attn.o_proj(attended)
    return hidden + layer.mlp(_norm(layer.post_attention_layernorm, hidden))


class Block(nn.Module):
    def __init__(self, layer: nn.Module, number: int, compile: bool) -> None:
        super().__init__()
        self.layer, self.number, self.compile_parts = layer, number, compile

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend, recompute: bool) -> Tensor:
        if recompute and torch.is_grad_enabled():
            return checkpoint(self.forward, hidden, cos, sin, attend, False, use_reentrant=False)
        query, key, value = compiled(_before_attention, self.compile_parts)(self.layer, hidden, cos, sin)
        attended = attend(self.number, query, key, value).flatten(1)
        return compiled(_after_attention, self.compile_parts)(self.layer, hidden, attended)


class Decoder(nn.Module):
    def __init__(self, model: Any, compile: bool = False) -> None:
        super().__init__()
        body = model.model
        self.embed, self.norm, self.rotary = body.embed_tokens, body.norm, body.rotary_emb
        self.blocks = nn.ModuleList(Block(layer, number, compile) for number, layer in enumerate(body.layers))

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, recompute_layers: int = 0) -> Tensor:
        """From [tokens] to the last hidden states, [tokens, hidden]."""
        hidden = self.embed(tokens)
        if torch.is_grad_enabled():  # ZeRO-3 sees a block's backward pass end by its input's gradient, even under LoRA
            hidden.requires_grad_()
        cos, sin = (part[0, :, None] for part in self.rotary(hidden, positions[None]))
        first, second = sin.chunk(2, -1)
        sin = torch.cat([-first, second], -1)  # with the signs in here, the rotation is a roll
        for number, block in enumerate(self.blocks):
            hidden = block(hidden, cos, sin, attend, number < recompute_layers)
        return self.norm(hidden)
