"""The weights that score without gradient. A copy is kept only where the policy's own cannot stand in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flowbal.learner.engine import Engine, wrap
from flowbal.learner.packing import Batch
from flowbal.learner.scorer import Scorer
from flowbal.methods import Method
from flowbal.model.loading import adapter_layers, switched_off
from flowbal.recipe.schema import Recipe


def local_values(weight: Any) -> Tensor:
    """This rank's part of a parameter: its shard under ZeRO-3, otherwise all of it."""
    return getattr(weight, "ds_tensor", weight).data


class Views:
    def __init__(self, engine: Engine, method: Method, recipe: Recipe, load: Callable[[], Scorer]) -> None:
        self.engine, self.recipe, self.refresh_steps = engine, recipe, method.teacher_refresh_steps
        self.adapters = adapter_layers(engine.scorer)
        teacher_is_initial = method.uses_hindsight and self.refresh_steps == 0
        self.initial = None
        if (method.uses_reference or teacher_is_initial) and not self.adapters:
            self.initial = self._freeze(load())[1]
        # A teacher renewed every step is the policy itself, if it has scored before the step's first update.
        self.snapshot: Scorer | None = None
        if method.uses_hindsight and (self.refresh_steps > 1 or (self.refresh_steps == 1 and method.top_k)):
            self.snapshot, self._snapshot_module = self._freeze(load())

    @torch.no_grad()
    def policy(self, batch: Batch, ids: Tensor | None = None) -> Tensor:
        return self.engine.module(batch, ids).logprobs

    @torch.no_grad()
    def reference(self, batch: Batch, ids: Tensor | None = None) -> Tensor:
        if self.initial is not None:
            return self.initial(batch, ids).logprobs
        if not self.adapters:
            raise TypeError("the method asks for reference scores, so it must set uses_reference = True")
        with switched_off(self.adapters):
            return self.policy(batch, ids)

    @torch.no_grad()
    def hindsight(self, batch: Batch, ids: Tensor | None = None) -> Tensor:
        if self.snapshot is not None:
            return self._snapshot_module(batch, ids).logprobs
        return self.policy(batch, ids) if self.refresh_steps else self.reference(batch, ids)

    def after_step(self, step: int) -> None:
        if self.snapshot is not None and step % self.refresh_steps == 0:
            for name, weight in self.snapshot.trainable.items():
                local_values(weight).copy_(local_values(self.engine.scorer.trainable[name]))

    def _freeze(self, scorer: Scorer) -> tuple[Scorer, Any]:
        scorer.requires_grad_(False)
        if self.recipe.learner.zero_stage == 3:
            return scorer, wrap(scorer, self.recipe)
        for name in scorer.weights.keys() - scorer.trainable.keys():
            scorer.weights[name].data = self.engine.scorer.weights[name].data  # the base under an adapter is shared
        return scorer, scorer.to(self.engine.device)
