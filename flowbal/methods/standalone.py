"""FlowBalance's loss for other trainers: checks plain lists of tensors, and calls the method that we train with."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flowbal.errors import InputError
from flowbal.methods.base import Outcome, Policy, Scores
from flowbal.methods.flowbalance import FlowBalance
from flowbal.recipe.loader import validate
from flowbal.recipe.methods import FlowBalanceOptions
from flowbal.records import SUCCESS_REWARD


def flowbalance_loss(
    policy: Sequence[Tensor],
    old: Sequence[Tensor],
    reference: Sequence[Tensor],
    hindsight: Sequence[Tensor | None] | None,
    rewards: Sequence[float] | Tensor,
    *,
    contexts: Sequence[int | None] | None = None,
    step: int = 1,
    **options: Any,
) -> Tensor:
    """One group's loss: the mean over its kept responses, or 0 if none is kept. Only `policy` gets a gradient.

    Each list has a [tokens] tensor of log-probs for each response; None in `hindsight` means no context. `options` are
    those of a recipe's `method`. With `cells="context"`, equal `contexts` share a log Z; by default the first success
    is taken to be everyone else's context, which leaves it alone in its cell.
    """
    method = FlowBalance(validate(FlowBalanceOptions, options))
    values = [float(reward) for reward in rewards]
    if not values or not all(map(math.isfinite, values)):
        raise InputError(f"rewards: should be one finite number for each response, not {values}")
    hindsight = [None] * len(values) if hindsight is None else hindsight
    if contexts is None:
        donor = next((index for index, reward in enumerate(values) if reward >= SUCCESS_REWARD), None)
        contexts = [None if tokens is None else int(index == donor) for index, tokens in enumerate(hindsight)]
    lists: dict[str, Sequence[Any]] = {"policy": policy, "old": old, "reference": reference, "hindsight": hindsight}
    for name, entries in (lists | {"contexts": contexts}).items():
        if len(entries) != len(values):
            raise InputError(f"{name}: has {len(entries)} responses, but there are {len(values)} rewards")
    trained, before, initial, teacher = (_by_index(name, entries, policy) for name, entries in lists.items())

    outcome = Outcome(step, values, [len(tokens) for tokens in policy], contexts)
    needs = method.needs(outcome)
    if missing := [index for index in needs.hindsight if index not in teacher]:
        raise InputError(f"hindsight[{missing[0]}]: is None, but the response has a context")
    if not needs.policy:
        return trained[0][:0].sum()  # a zero on which `backward` works
    current = {index: tokens.detach() for index, tokens in trained.items()}
    scores = Scores(outcome, sampled=before, old=before, reference=initial, hindsight=teacher, current=current)
    return method.loss(scores, {index: Policy(trained[index]) for index in needs.policy}).total / needs.denominator


def _by_index(name: str, entries: Sequence[Tensor | None], policy: Sequence[Tensor]) -> dict[int, Tensor]:
    checked = {}
    for index, tokens in enumerate(entries):
        if tokens is None and name == "hindsight":
            continue
        if not isinstance(tokens, Tensor) or tokens.ndim != 1:
            raise InputError(f"{name}[{index}]: should be a tensor with one dimension, a log-prob for each token")
        if len(tokens) != len(policy[index]):
            raise InputError(f"{name}[{index}]: has {len(tokens)} tokens, but policy[{index}] has {len(policy[index])}")
        tokens = tokens.to(torch.promote_types(tokens.dtype, torch.float32))  # half precision cannot hold the sums
        checked[index] = tokens if name == "policy" else tokens.detach()
    return checked
