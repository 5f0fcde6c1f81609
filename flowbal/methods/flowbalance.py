"""FlowBalance: fit the policy to `reference * exp(energy / tau)`, with log Z estimated from the group itself.

G_i   = mean_t clip(hindsight_t - reference_t)
E_i   = eta_a A_i + beta_g G_i sign(A_i)
l(v)  = sum_t (v_t - reference_t) / T_i^rho
log Z = mean_i (E_i / tau - l_i(old)), without gradient
loss  = mean_i (tau (log Z + l_i(policy)) - E_i)^2
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flowbal.errors import InputError
from flowbal.methods.base import Loss, Method, Needs, Outcome, Policy, Scores
from flowbal.methods.maths import advantages, importance_weight, sign, sum_losses, token_kl
from flowbal.recipe.loader import validate
from flowbal.recipe.methods import FlowBalanceOptions
from flowbal.records import SUCCESS_REWARD


def hindsight_gain(options: FlowBalanceOptions, hindsight: Tensor, reference: Tensor) -> Tensor:
    return (hindsight - reference).clamp(-options.gain_clip, options.gain_clip).mean()


def energy(options: FlowBalanceOptions, advantage: float, gain: Tensor | float) -> Tensor | float:
    return options.eta_a * advantage + _gain_weight(options, advantage) * gain


def _gain_weight(options: FlowBalanceOptions, advantage: float) -> float:
    return options.beta_g * (sign(advantage) if options.sign_gate else 1)


class FlowBalance(Method[FlowBalanceOptions]):
    def __init__(self, options: FlowBalanceOptions) -> None:
        super().__init__(options)
        self.uses_reference = options.prior == "reference"
        self.uses_hindsight = bool(options.beta_g or options.beta_g_final)
        self.teacher_refresh_steps = options.teacher_refresh_steps

    def needs(self, outcome: Outcome) -> Needs:
        options = self._options_at(outcome.step)
        kept = sorted(index for cell in self._cells(outcome) for index in cell)
        if options.skip_equal_rewards and not any(advantages(outcome.rewards)):
            return Needs(len(kept))  # still in the divisor, so the other groups weigh what they did
        guided = self._guided(options, outcome)
        uses_old = "old" in (options.log_z_from, options.prior)
        return Needs(
            len(kept),
            policy=kept,
            reference=kept if self.uses_reference else (),
            hindsight=[index for index in kept if index in guided],
            old=kept if uses_old and options.rho < 1 else (),  # a sum would add up the sampler's rounding
            current=kept if options.log_z_from == "current" else (),
        )

    def loss(self, scores: Scores, policy: dict[int, Policy]) -> Loss:
        cells = [cell for cell in self._cells(scores.outcome) if not policy.keys().isdisjoint(cell)]
        return sum_losses(loss for cell in cells for loss in self._cell_losses(scores, cell, policy))

    def _cell_losses(self, scores: Scores, cell: list[int], policy: dict[int, Policy]) -> Iterator[Loss]:
        outcome = scores.outcome
        options, signals = self._options_at(outcome.step), self._signals(outcome)
        prior = scores.reference if self.uses_reference else scores.old
        fitted = scores.current if options.log_z_from == "current" else scores.old

        def log_ratio(index: int, logprobs: Tensor) -> Tensor:
            return (logprobs - prior[index]).sum() / outcome.lengths[index] ** options.rho

        guided = self._guided(options, outcome)
        gains = {i: hindsight_gain(options, scores.hindsight[i], prior[i]) for i in cell if i in guided}
        energies = {i: energy(options, signals[i], gains.get(i, 0.0)) for i in cell}
        log_z = torch.stack([energies[i] / options.tau - log_ratio(i, fitted[i]) for i in cell]).mean()

        for index in filter(policy.__contains__, cell):
            logprobs = policy[index].logprobs
            residual = options.tau * (log_z + log_ratio(index, logprobs)) - energies[index]
            weight = importance_weight(logprobs, scores.sampled[index], options.importance_cap, per_token=False)
            terms = {
                "loss/advantage": logprobs.new_full((), abs(signals[index])),
                "loss/log_z": log_z,
                "loss/residual": residual.abs(),
            }
            if index in gains:
                terms["hindsight/gain"] = gains[index].abs()
            if self.uses_reference:
                terms["hindsight/drift"] = (scores.old[index] - prior[index]).mean()
                terms["loss/kl"] = token_kl(logprobs.detach(), prior[index])
            yield Loss(options.loss_scale * weight * residual.square(), terms)

    def _cells(self, outcome: Outcome) -> list[list[int]]:
        """The sets of responses that share a log Z. A response in none is masked."""
        by_context = self.uses_hindsight and self.options.cells == "context"
        needs_context = self.uses_hindsight and self.options.without_context == "mask"
        cells = defaultdict(list)
        for index, context in enumerate(outcome.contexts):
            if outcome.lengths[index] and (context is not None or not needs_context):
                cells[context if by_context else None].append(index)
        return [cell for cell in cells.values() if len(cell) > 1]  # log Z would absorb a lone response's energy

    def _signals(self, outcome: Outcome) -> Sequence[float]:
        return advantages(outcome.rewards) if self.options.signal == "advantage" else outcome.rewards

    def _guided(self, options: FlowBalanceOptions, outcome: Outcome) -> set[int]:
        """The responses whose gain counts."""
        weights = [_gain_weight(options, signal) for signal in self._signals(outcome)]
        return {index for index, weight in enumerate(weights) if weight and outcome.contexts[index] is not None}

    def _options_at(self, step: int) -> FlowBalanceOptions:
        options = self.options
        done = min(1, (step - 1) / (options.schedule_steps - 1))
        ends = {"eta_a": (options.eta_a, options.eta_a_final), "beta_g": (options.beta_g, options.beta_g_final)}
        now = {name: (1 - done) * first + done * last for name, (first, last) in ends.items() if last is not None}
        return options.model_copy(update=now)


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
