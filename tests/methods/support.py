"""A stand-in for the learner, which hands a method only the scores that it asked for."""

from dataclasses import dataclass, field

import torch

from flowbal.methods import Outcome, Policy, Scores, build_method
from flowbal.recipe.loader import load_recipe

METHODS = ["flowbalance", "grpo", "rlsd", "opsd", "flowrl"]
RELEASED = {"cells": "context", "without_context": "mask"}
PAPER = {"rho": 0, "log_z_from": "current", "loss_scale": 0.5}


def make_method(name="flowbalance", **options):
    return build_method(load_recipe("quickstart", [f"method.name={name}", f"method={options}"]).method)


def tensors(rows):
    return [torch.tensor(row, dtype=torch.float64) for row in rows]


@dataclass
class Example:
    """A group with every view. By default, the four responses of the worked example."""

    rewards: tuple = (1, 1, 0, 0)
    contexts: tuple = (0, 0, 0, 0)
    step: int = 1
    on_policy: bool = False
    policy: list = field(default_factory=lambda: tensors([[-0.5, -1.0], [-0.2, -0.8, -1.5], [-1.2, -0.3], [-0.8]]))
    old: list = field(default_factory=lambda: tensors([[-0.6, -1.0], [-0.5, -0.7, -1.5], [-0.9, -0.4], [-2.0]]))
    reference: list = field(default_factory=lambda: tensors([[-0.7, -1.1], [-0.4, -0.9, -6.0], [-1.0, -0.5], [-1.5]]))
    hindsight: list = field(default_factory=lambda: tensors([[-0.4, -0.9], [-0.1, -1.2, -1.0], [-2.0, -0.2], [-1.0]]))
    sampled: list | None = None
    head: torch.Tensor = field(default_factory=lambda: torch.tensor(0.5, dtype=torch.float64))

    @property
    def outcome(self):
        return Outcome(self.step, self.rewards, [len(tokens) for tokens in self.policy], self.contexts)

    def scores(self, needs):
        return Scores(
            self.outcome,
            sampled=dict(enumerate(self.sampled or self.old)),
            old=dict(enumerate(self.old)),
            reference={index: self.reference[index] for index in needs.reference},
            hindsight={index: self.hindsight[index] for index in needs.hindsight},
            current={index: self.policy[index].detach() for index in needs.current},
            on_policy=self.on_policy,
        )

    def training_pass(self, index):
        # The sampled token stands in as the policy's only top token.
        logprobs = self.policy[index]
        return Policy(logprobs, self.head, logprobs[:, None], self.hindsight[index][:, None])


@dataclass
class Result:
    loss: float
    gradients: list  # for each response, with zeros where it is not trained
    head_gradient: float
    terms: dict

    @property
    def gradient(self):
        return torch.cat(self.gradients).tolist()


def learn(method, example, micro_batches=None):
    """One update on one group."""
    leaves = [*example.policy, example.head]
    for leaf in leaves:
        leaf.requires_grad_().grad = torch.zeros_like(leaf)
    needs = method.needs(example.outcome)
    total, terms = 0.0, {}
    for batch in micro_batches or [needs.policy]:
        if policy := {index: example.training_pass(index) for index in batch if index in needs.policy}:
            loss = method.loss(example.scores(needs), policy)
            (loss.total / needs.denominator).backward()
            total += loss.total.item() / needs.denominator
            for name, values in loss.terms.items():
                terms.setdefault(name, []).extend(values.flatten().tolist())
    means = {name: sum(values) / len(values) for name, values in terms.items()}
    return Result(total, [leaf.grad for leaf in example.policy], example.head.grad.item(), means)


def random_example(seed, lengths, **settings):
    generator = torch.Generator().manual_seed(seed)
    centres = [-1 - 2 * torch.rand(length, generator=generator, dtype=torch.float64) for length in lengths]
    views = {
        view: [centre - 0.6 * torch.rand(len(centre), generator=generator, dtype=torch.float64) for centre in centres]
        for view in ("policy", "old", "reference", "hindsight", "sampled")
    }
    return Example(**views, **settings)
