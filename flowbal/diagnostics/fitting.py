"""Trains a table of logits through the real losses, on a task whose every response can be listed.

A response is a run of the digits 1 to 3 that ends once they add up to 4 or more. It is correct if they make exactly 4.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from flowbal.diagnostics.space import Distribution, Space, total_variation
from flowbal.diagnostics.studies import Study
from flowbal.methods import Method, Outcome, Policy, Scores, advantages, build_method
from flowbal.methods.flowbalance import hindsight_gain
from flowbal.recipe.methods import FlowBalanceOptions, GrpoOptions, MethodOptions

DIGITS, TOTAL = (1, 2, 3), 4
GROUP_SIZE, GROUPS_PER_STEP, LEARNING_RATE = 8, 2, 0.1
ALIVE = 0.01  # the probability at which a correct answer still counts
SUMMED = FlowBalanceOptions(eta_a=1, rho=0)


def _responses(prefix: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
    if sum(prefix) >= TOTAL:
        yield prefix
    else:
        for digit in DIGITS:
            yield from _responses((*prefix, digit))


class DigitSums:
    def __init__(self) -> None:
        self.responses = list(_responses())
        self.rewards = [float(sum(response) == TOTAL) for response in self.responses]
        self.lengths = [len(response) for response in self.responses]
        tokens = [(response[:at], digit) for response in self.responses for at, digit in enumerate(response)]
        prefixes = sorted({prefix for prefix, _ in tokens})
        self._entries = torch.tensor([prefixes.index(prefix) * len(DIGITS) + digit - 1 for prefix, digit in tokens])
        self._starts = [0, *accumulate(self.lengths)][:-1]
        noise = torch.from_numpy(np.random.default_rng(0).normal(scale=0.5, size=(2, len(prefixes), len(DIGITS))))
        self.initial_logits = noise[0]
        self.reference, self.hindsight = self.logprobs(noise[0]), self.logprobs(noise.sum(0))

    def logprobs(self, logits: Tensor) -> Sequence[Tensor]:
        """From [prefixes, digits] logits to the token log-probs of every response."""
        return logits.log_softmax(-1).flatten()[self._entries].split(self.lengths)

    def distribution(self, logprobs: Sequence[Tensor]) -> Distribution:
        return np.exp(np.add.reduceat(torch.cat(list(logprobs)).detach().numpy(), self._starts))

    def space(self, options: FlowBalanceOptions) -> Space:
        """With the advantages of a group that holds each response once."""
        gains = [hindsight_gain(options, *pair).item() for pair in zip(self.hindsight, self.reference, strict=True)]
        return Space(self.distribution(self.reference).tolist(), advantages(self.rewards), gains)

    def train(self, options: MethodOptions, steps: int, seed: int | None = None) -> Distribution:
        """On sampled groups. Without a seed, the one group holds each response once, which fixes the energies."""
        method, generator, count = build_method(options), np.random.default_rng(seed), len(self.responses)
        logits = self.initial_logits.clone().requires_grad_()
        optimizer = torch.optim.Adam([logits], lr=LEARNING_RATE)
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)  # so that the sampling noise dies down
        for step in range(1, steps + 1):
            logprobs = self.logprobs(logits)
            groups = [list(range(count))]
            if seed is not None:
                groups = generator.choice(count, (GROUPS_PER_STEP, GROUP_SIZE), p=self.distribution(logprobs)).tolist()
            totals, denominators = zip(*(self._loss(method, step, group, logprobs) for group in groups), strict=True)
            optimizer.zero_grad()
            (torch.stack(totals).sum() / sum(denominators)).backward()
            optimizer.step()
            decay.step()
        return self.distribution(self.logprobs(logits))

    def _loss(self, method: Method, step: int, group: list[int], logprobs: Sequence[Tensor]) -> tuple[Tensor, float]:
        outcome = Outcome(step, [self.rewards[i] for i in group], [self.lengths[i] for i in group], [0] * len(group))
        needs = method.needs(outcome)
        if not needs.policy:
            return 0 * logprobs[0].sum(), needs.denominator
        old, reference, hindsight = (
            {index: view[response].detach() for index, response in enumerate(group)}
            for view in (logprobs, self.reference, self.hindsight)
        )
        scores = Scores(outcome, old, old, reference, hindsight, current=old, on_policy=True)
        return method.loss(scores, {i: Policy(logprobs[group[i]]) for i in needs.policy}).total, needs.denominator


def fixed_points(steps: int, seeds: int) -> Study:
    """Where training ends, with fixed energies and with advantages from sampled groups."""
    task = DigitSums()
    space = task.space(SUMMED)
    target = space.target(SUMMED)
    ends = {
        "reference": [np.array(space.reference)],
        "target": [target],
        "flowbalance, rho 0, fixed energies": [task.train(SUMMED, steps)],
    }
    sampled = {"flowbalance, rho 0": SUMMED, "flowbalance, defaults": FlowBalanceOptions(), "grpo": GrpoOptions()}
    ends |= {name: [task.train(options, steps, seed) for seed in range(seeds)] for name, options in sampled.items()}
    return {
        "inputs": SUMMED.model_dump(include={"eta_a", "beta_g", "tau", "rho"}) | {"steps": steps, "seeds": seeds},
        "responses": ["+".join(map(str, response)) for response in task.responses],
        "rewards": task.rewards,
        "policies": {
            name: {
                "distribution": [end.tolist() for end in runs],
                "total_variation": [total_variation(end, target) for end in runs],
                "success": [space.success(end) for end in runs],
                "alive": [int((space.correct(end) >= ALIVE).sum()) for end in runs],
                "simpson": [space.simpson(end) for end in runs],
            }
            for name, runs in ends.items()
        },
    }
