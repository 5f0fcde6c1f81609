"""The embedded sampler's matrix products. With few rows they are most of its time."""

from typing import Any

import torch
from torch import Tensor

from flowbal.model.decoder import Project, side_by_side

TYPICAL_ROWS = 32


class PackedLinears:
    """On a CPU with bfloat16, layers that read the same rows become one matrix in oneDNN's own layout.

    Laying a matrix out anew for each product would take a third of the time.
    """

    def __init__(self, embedding: Tensor) -> None:
        self.embedding = embedding
        self.enabled = embedding.is_cpu and embedding.dtype == torch.bfloat16
        self.homes: dict[Tensor, tuple[_Packed, int]] = {}

    def join(self, *linears: Any) -> Project:
        if not (self.enabled and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            return side_by_side(*linears)
        packed = _Packed(linears)
        for place, linear in enumerate(linears):
            self.homes[linear.weight] = packed, place
            packed.set_part(place, linear.weight)
            if linear.weight is not self.embedding:
                linear.weight.data = linear.weight.new_empty(0)
        return packed

    def set_weight(self, weight: Tensor, values: Tensor) -> None:
        if weight in self.homes:
            packed, place = self.homes[weight]
            packed.set_part(place, values)
        if weight.numel():
            weight.copy_(values)


class _Packed:
    def __init__(self, linears: tuple[Any, ...]) -> None:
        self.sizes = [linear.out_features for linear in linears]
        self.biases = [(place, linear.bias) for place, linear in enumerate(linears) if linear.bias is not None]
        self.adapters = [
            (place, linear, linear.lora_A.default.weight, linear.lora_B.default.weight, linear.scaling["default"])
            for place, linear in enumerate(linears)
            if hasattr(linear, "lora_A")
        ]
        self.arrived: dict[int, Tensor] = {}

    def set_part(self, place: int, values: Tensor) -> None:
        is_last = len(self.arrived) + 1 == len(self.sizes)
        self.arrived[place] = values if is_last else values.clone()  # the sender is about to use its buffer again
        if is_last:
            parts = [self.arrived.pop(place) for place in range(len(self.sizes))]
            whole = torch.cat(parts) if parts[1:] else parts[0]
            self.matrix = torch.ops.mkldnn._reorder_linear_weight(whole, TYPICAL_ROWS)

    def __call__(self, rows: Tensor) -> list[Tensor]:
        product = torch.ops.mkldnn._linear_pointwise.default(rows, self.matrix, None, "none", [], "")
        parts = product.split_with_sizes(self.sizes, 1) if self.sizes[1:] else [product]
        for place, bias in self.biases:
            parts[place].add_(bias)
        for place, linear, down, up, scale in self.adapters:
            if not linear.disable_adapters:
                parts[place].addmm_(rows @ down.T, up.T, alpha=scale)
        return parts
