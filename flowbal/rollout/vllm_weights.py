"""Mixed into each of vLLM's workers, to load the weights that the sync service brings."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from flowbal.sync.transport import WeightTarget


class VllmWeights(WeightTarget):
    # vLLM's worker provides these.
    model_runner: Any
    vllm_config: Any
    device: torch.device

    def sync_place(self) -> tuple[torch.device, int]:
        return self.device, get_tensor_model_parallel_rank()

    def sync_begin(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            start_reload(self.model_runner.get_model())

    def sync_load(self, tensors: list[tuple[str, Tensor]]) -> Iterable[str]:
        # vLLM may hold a tensor until the rest of its layer arrives, by when the slot has been used again.
        with set_current_vllm_config(self.vllm_config):
            return self.model_runner.get_model().load_weights((name, tensor.clone()) for name, tensor in tensors)

    def sync_end(self) -> Iterable[str]:
        model = self.model_runner.get_model()
        with set_current_vllm_config(self.vllm_config):
            finish_reload(model, self.vllm_config.model_config, self.device)
        self.model_runner.on_target_weights_replaced()
        return [name for name, _ in model.named_parameters() if name.endswith((".weight", ".bias"))]
