"""The one model pass that every view and every method uses."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flowbal.learner.head import LogProbHead
from flowbal.learner.packing import Batch, pad_rows
from flowbal.model.decoder import Decoder

METHOD_HEAD = "method_head."  # the prefix of its parameters' names, which no exported model has


class Scored(NamedTuple):
    logprobs: Tensor  # [targets, 1 + top_k], or at the ids asked for
    ids: Tensor
    method_head: Tensor | None  # [continuations]


class Scorer(nn.Module):
    def __init__(self, model: Any, temperature: float, compile: bool, method_head: nn.Module | None = None) -> None:
        super().__init__()
        self.decoder = Decoder(model, compile)
        self.head = LogProbHead(model.lm_head.weight, temperature, compile)
        self.method_head = method_head
        self.recompute_layers, self.head_tokens = 0, slice(None)  # the part of a prompt that the method's head reads
        # Under transformers' names, which checkpoints and samplers use too.
        self.weights: dict[str, nn.Parameter] = dict(model.named_parameters())
        if method_head is not None:
            self.weights |= {METHOD_HEAD + name: weight for name, weight in method_head.named_parameters()}
        self.trainable = {name: weight for name, weight in self.weights.items() if weight.requires_grad}

    def forward(self, batch: Batch, ids: Tensor | None = None, top_k: int = 0) -> Scored:
        attention = batch.attention
        hidden = self.decoder(attention.tokens, attention.positions, attention, self.recompute_layers)
        ids = batch.targets[:, None] if ids is None else pad_rows(ids)
        logprobs, ids = self.head(hidden.index_select(0, batch.sources), ids, top_k)
        if self.method_head is None:
            return Scored(logprobs, ids, None)
        prompts = torch.stack([hidden[context[self.head_tokens]].mean(0) for context in batch.contexts])
        return Scored(logprobs, ids, self.method_head(prompts)[:, 0].float())
