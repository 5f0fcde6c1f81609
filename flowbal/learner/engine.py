"""DeepSpeed, set up so that gradients add up as sums and are rescaled once."""

import math
import os
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.utils import set_z3_leaf_modules

from flowbal.learner.memory import MAX_BUCKET_VALUES
from flowbal.learner.packing import Batch, filler
from flowbal.learner.scorer import Scored, Scorer
from flowbal.model.decoder import Block
from flowbal.recipe.schema import Recipe


def join_ranks(store: dist.Store, rank: int, ranks: int, device: torch.device) -> None:
    # DeepSpeed would spend a minute compiling this op, for the same result.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ["LOCAL_RANK"] = "0"  # each rank sees only its own GPU
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")  # else a sampler lost in a broadcast ends this process
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    deepspeed.init_distributed(backend)


def wrap(scorer: Scorer, recipe: Recipe, optimizer: torch.optim.Optimizer | None = None) -> Any:
    stage, bf16 = recipe.learner.zero_stage, recipe.model.dtype == "bfloat16"
    values = sum(weight.numel() for weight in scorer.trainable.values())
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": min(MAX_BUCKET_VALUES, values // 8 + 1)}
    if stage == 3:
        set_z3_leaf_modules(scorer, [Block])  # a block is gathered whole, so that its inside can be compiled
        # Passes come in no fixed order, so DeepSpeed's record of the last one is no guide to what to keep.
        zero |= {"param_persistence_threshold": 0, "max_reuse_distance": 0, "memory_efficient_linear": False}
        zero["prefetch_bucket_size"] = sum(weight.numel() for weight in scorer.decoder.blocks[0].parameters())
    if optimizer is not None and recipe.learner.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # any number of backward passes, and then a step
        "gradient_clipping": 0.0,
        "bf16": {"enabled": bf16, "check_grad_overflow": True, "immediate_grad_update": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
    }
    return deepspeed.initialize(model=scorer, optimizer=optimizer, config=config)[0]


class Engine:
    """The policy being trained."""

    def __init__(self, scorer: Scorer, recipe: Recipe, device: torch.device) -> None:
        self.scorer, self.settings, self.device = scorer, recipe.learner, device
        self.adam = torch.optim.AdamW(
            scorer.trainable.values(),
            betas=(self.settings.beta1, self.settings.beta2),
            weight_decay=self.settings.weight_decay,
            fused=True,
        )
        self.adam.register_step_pre_hook(self._rescale)
        self.module = wrap(scorer, recipe, self.adam)
        if dist.get_world_size() == 1 and isinstance(self.module.optimizer, BF16_Optimizer):
            self.module.enable_backward_allreduce = False  # it would only copy the gradient to and fro
        self.updates = 0
        self._divisor = 1.0
        self._accumulated = False
        self._empty_tokens = 1024 if device.type == "cuda" else 2  # GPU kernels are tuned to the first pass they see

    def backward(self, scored: Scored, loss: torch.Tensor | float = 0.0) -> None:
        # ZeRO reduces parameters in step across ranks, so every one of them must get a gradient, if only of zero.
        outputs = [scored.logprobs, *([] if scored.method_head is None else [scored.method_head])]
        self.module.backward(loss + sum(output.flatten()[:0].sum() for output in outputs))
        self._accumulated = True

    def update(self, denominator: float, lr: float) -> float:
        """Divides the summed gradient, clips it and steps. Returns its norm; if that is not finite, nothing changed."""
        if not self._accumulated:  # a zero gradient still moves the weights, by momentum and decay
            self.backward(self.module(Batch([filler(2, self._empty_tokens)], self.device)))
        for group in self.adam.param_groups:
            group["lr"] = lr
        self._divisor = denominator / dist.get_world_size()  # DeepSpeed has averaged over the ranks
        self.module.step()
        self._accumulated = False
        if not self.module.was_step_applied():
            return math.nan
        self.updates += 1
        return self._norm()

    def reset_optimizer(self, updates: int) -> None:
        """An empty update allocates Adam's state and copies the master weights to the working ones."""
        self.update(1, lr=0)
        self.updates = updates
        for state in self.adam.state.values():
            state["step"].fill_(updates)

    def _norm(self) -> float:
        return float(self.module.optimizer._global_grad_norm) / self._divisor

    def _rescale(self, *_: Any) -> None:
        # Fused Adam divides by `grad_scale` as it reads the gradient, which saves two passes over it.
        clip = max(1.0, (self._norm() + 1e-6) / self.settings.max_grad_norm)
        self.adam.grad_scale = torch.tensor(self._divisor * clip)  # type: ignore[attr-defined]
