"""Runs a transformers model's layers on one row of tokens, with the caller's attention.

Attention is the only part that depends on how the tokens are arranged. The parts before and after it see just a number
of tokens, so they compile once for all layers and all lengths.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # layer number, query, key, value
Project = Callable[[Tensor], Sequence[Tensor]]  # the outputs of linear layers that read the same rows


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


def side_by_side(*linears: nn.Module) -> Project:
    return lambda rows: [linear(rows) for linear in linears]


def _before_attention(block: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    attention, hidden = block.layer.self_attn, _norm(block.layer.input_layernorm, hidden)
    query, key, value = (part.unflatten(1, (-1, attention.head_dim)) for part in block.into_attention(hidden))
    if block.norms_heads:
        query, key = _norm(attention.q_norm, query), _norm(attention.k_norm, key)
    half = attention.head_dim // 2
    return *(torch.addcmul(part * cos, part.roll(half, -1), sin) for part in (query, key)), value


def _after_attention(block: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + block.out_of_attention(attended)[0]
    gate, up = block.into_mlp(_norm(block.layer.post_attention_layernorm, hidden))
    return hidden + block.out_of_mlp(block.layer.mlp.act_fn(gate) * up)[0]


class Block(nn.Module):
    def __init__(self, layer: Any, number: int, compile: bool, join: Callable[..., Project]) -> None:
        super().__init__()
        self.layer, self.number, self.compile_parts = layer, number, compile
        attention, mlp = layer.self_attn, layer.mlp
        self.norms_heads = hasattr(attention, "q_norm")
        self.into_attention = join(attention.q_proj, attention.k_proj, attention.v_proj)
        self.into_mlp = join(mlp.gate_proj, mlp.up_proj)
        self.out_of_attention, self.out_of_mlp = join(attention.o_proj), join(mlp.down_proj)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend, recompute: bool) -> Tensor:
        if recompute and torch.is_grad_enabled():
            return checkpoint(self.forward, hidden, cos, sin, attend, False, use_reentrant=False)
        query, key, value = compiled(_before_attention, self.compile_parts)(self, hidden, cos, sin)
        attended = attend(self.number, query, key, value).flatten(1)
        return compiled(_after_attention, self.compile_parts)(self, hidden, attended)


class Decoder(nn.Module):
    def __init__(self, model: Any, compile: bool = False, join: Callable[..., Project] = side_by_side) -> None:
        super().__init__()
        body = model.model
        self.embed, self.norm, self.rotary = body.embed_tokens, body.norm, body.rotary_emb
        self.blocks = nn.ModuleList(Block(layer, number, compile, join) for number, layer in enumerate(body.layers))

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
