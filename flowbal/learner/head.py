"""Log-probs of chosen tokens, a chunk of positions at a time, so that memory never holds length x vocabulary."""

from typing import Any

import torch
from torch import Tensor, nn

from flowbal.learner.memory import CHUNK_LOGITS, CPU_CACHE_LOGITS
from flowbal.model.decoder import compiled
from flowbal.model.forest import ROW_MULTIPLE


def _normaliser(logits: Tensor, temperature: float) -> Tensor:
    scaled = logits.float() / temperature
    return scaled[:, :1] - scaled.log_softmax(-1)[:, :1]  # one kernel, where `logsumexp` takes four


def _spread(logits: Tensor, normaliser: Tensor, total: Tensor, temperature: float) -> Tensor:
    """The part of the logits' gradient that comes through the normaliser."""
    return (logits.float() / temperature).sub_(normaliser).exp_().mul_(-total).to(logits.dtype)


class _ChosenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, top_k: int, head: "LogProbHead") -> Any:
        rows, block_rows = head.rows(weight)
        normalise = compiled(_normaliser, head.compile_parts)
        picked, chosen, normalisers = [], [], []
        for chunk, chunk_ids in zip(hidden.split(rows), ids.split(rows), strict=True):
            logits = chunk @ weight.T
            chosen.append(torch.cat([chunk_ids, logits.topk(top_k).indices], 1) if top_k else chunk_ids)
            picked.append(logits.gather(1, chosen[-1]))
            normalisers += [normalise(block, head.temperature) for block in logits.split(block_rows)]
        ids, normaliser = torch.cat(chosen), torch.cat(normalisers)
        logprobs = torch.cat(picked).float() / head.temperature - normaliser
        ctx.head, ctx.last_logits = head, logits
        ctx.save_for_backward(hidden, weight, ids, normaliser, logprobs)
        ctx.mark_non_differentiable(ids)
        return logprobs, ids

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        hidden, weight, ids, normaliser, logprobs = ctx.saved_tensors
        head = ctx.head
        rows, block_rows = head.rows(weight)
        spread = compiled(_spread, head.compile_parts)
        grad = grad / head.temperature
        total = grad.sum(1, keepdim=True)
        # At a chosen token the two parts nearly cancel, so they are added before rounding.
        # The first id may occur again among the top k.
        repeats = ids == ids[:, :1]
        at_chosen = torch.where(repeats, (grad * repeats).sum(1, keepdim=True), grad) - total * logprobs.exp()

        hidden_grad, weight_grad = torch.empty_like(hidden), None
        logits, ctx.last_logits = ctx.last_logits, None
        for start in reversed(range(0, len(hidden), rows)):
            chunk = slice(start, start + rows)
            logits = hidden[chunk] @ weight.T if logits is None else logits
            blocks = (part.split(block_rows) for part in (logits, normaliser[chunk], total[chunk]))
            for block, block_normaliser, block_total in zip(*blocks, strict=True):
                block.copy_(spread(block, block_normaliser, block_total, head.temperature))
            places = torch.arange(len(logits), device=logits.device)[:, None]
            logits[places, ids[chunk]] = at_chosen[chunk].to(logits.dtype)  # `scatter_` would copy them to float32
            torch.mm(logits, weight, out=hidden_grad[chunk])
            if ctx.needs_input_grad[1]:
                part = logits.T @ hidden[chunk]
                weight_grad = part if weight_grad is None else weight_grad.float().add_(part)
            logits = None
        return hidden_grad, weight_grad, None, None, None


class LogProbHead(nn.Module):
    def __init__(self, weight: nn.Parameter, temperature: float, compile: bool) -> None:
        super().__init__()
        self.weight, self.temperature, self.compile_parts = weight, temperature, compile

    def forward(self, hidden: Tensor, ids: Tensor, top_k: int = 0) -> tuple[Tensor, Tensor]:
        """Float32 log-probs at `ids`, [positions, n], then at the `top_k` likeliest tokens; and the ids of them all."""
        return _ChosenLogProbs.apply(hidden, self.weight, ids, min(top_k, len(self.weight)), self)

    def rows(self, weight: Tensor) -> tuple[int, int]:
        """Positions in a chunk, and in a block of it."""
        rows = ROW_MULTIPLE * max(1, CHUNK_LOGITS[weight.device.type] // len(weight) // ROW_MULTIPLE)
        return rows, rows if weight.is_cuda else 2 * max(1, CPU_CACHE_LOGITS // len(weight) // 2)
