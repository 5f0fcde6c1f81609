"""FlowBalance: fit the policy to `reference * exp(energy / tau)`, with log Z estimated from the group itself.

G_i   = mean_t clip(hindsight_t - reference_t)
E_i   = eta_a A_i + beta_g G_i sign(A_i)
l(v)  = sum_t (v_t - reference_t) / T_i^rho
log Z = mean_i (E_i / tau - l_i(old)), without gradient
loss  = mean_i (tau (log Z + l_i(policy)) - E_i)^2
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from flowbal.methods.base import Loss, Method, Needs, Outcome, Policy, Scores
from flowbal.methods.maths import advantages, importance_weight, sign, sum_losses, token_kl
from flowbal.recipe.methods import FlowBalanceOptions


def hindsight_gain(options: FlowBalanceOptions, hindsight: Tensor, reference: Tensor) -> Tensor:
    return (hindsight - reference).clamp(-options.gain_clip, options.gain_clip).mean()


def energy(options: FlowBalanceOptions, advantage: float, gain: Tensor | float) -> Tensor | float:
    return options.eta_a * advantage + _gain_weight(options, advantage) * gain


def _gain_weight(options: FlowBalanceOptions, advantage: float) -> float:
    return options.beta_g * (sign(advantage) if options.sign_gate else 1)


class FlowBalance(Method[FlowBalanceOptions]):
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
