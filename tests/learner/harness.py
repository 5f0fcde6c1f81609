"""Steps on real DeepSpeed ranks, beside the plain implementation."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from benchmarks.plain import Plain
from flowbal.learner.scorer import METHOD_HEAD
from flowbal.methods import build_method
from flowbal.model.loading import add_adapter
from flowbal.records import Group, Problem, Response
from tests.support import tiny

TOP_K, KL_CAP = 7, 0.3  # a random model has tokens on both sides of this cap
FORMS = {
    "flowbalance": [],
    "flowbalance_released": ["method={cells: context, without_context: mask, teacher_refresh_steps: 0}"],
    "flowbalance_paper": ["method={rho: 0, log_z_from: current, loss_scale: 0.5}"],
    "grpo": ["method.name=grpo"],
    "rlsd": ["method.name=rlsd"],
    "opsd": ["method.name=opsd", f"method.top_k={TOP_K}", f"method.kl_cap={KL_CAP}"],
    "flowrl": ["method.name=flowrl"],
}
# With no momentum and no clipping, Adam's first moment is the last update's gradient.
BARE = ["learner={beta1: 0, max_grad_norm: 1e9}", "rollout.prompts_per_step=4"]
REWARDS = [[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 1]]


def make_recipe(model, form="flowbalance", *overrides):
    return tiny.recipe(model, "unused", *BARE, *FORMS[form], *overrides)


def make_groups(step, rewards=REWARDS, own_context=False):
    """Of every kind, with very unequal lengths. The sampler's log-probs are near a random model's, but not equal."""
    random, groups = np.random.default_rng(step), []

    def tokens(count):
        return random.integers(0, 80, count).astype(np.int32)

    for place, row in enumerate(rewards):
        group = Group((step - 1) * len(rewards) + place, Problem("p", "", ""), tokens(random.integers(1, 12)))
        successes = [i for i, reward in enumerate(row) if reward]
        group.hindsight_prompts = [tokens(random.integers(20, 40)) for _ in successes[:2]]
        for i, (reward, length) in enumerate(zip(row, random.permutation([1, 3, 11, 40]), strict=True)):
            context = next((n for n, donor in enumerate(successes) if donor != i or own_context), None)
            logprobs = random.normal(-4.6, 0.5, length).astype(np.float32)
            versions = np.full(length, step - 1, np.int32)
            group.responses.append(Response(tokens(length), logprobs, versions, True, "", float(reward), context))
        groups.append(group)
    return groups


def take_step(ranks, step, groups, waves=1):
    for wave in range(waves):
        ranks.call("feed", step, groups[::-1][wave::waves])
    return ranks.call("finish")


def saved(ranks, kind):
    with tempfile.TemporaryDirectory() as folder:
        ranks.call("save", Path(folder))
        return read(Path(folder), kind)


def read(folder, kind):
    return {name: t.clone() for path in folder.glob(f"{kind}-*.safetensors") for name, t in load_file(path).items()}


def make_plain(recipe, form, weights):
    reference, policy = tiny.load(recipe.model.name), tiny.load(recipe.model.name)
    if recipe.model.lora:
        add_adapter(policy, recipe.model.lora)
    head = build_method(recipe.method).make_head(policy.config.hidden_size)
    trainable = {name: weight for name, weight in policy.eval().named_parameters() if weight.requires_grad}
    trainable |= {METHOD_HEAD + name: weight for name, weight in (head.named_parameters() if head else ())}
    assert trainable.keys() == weights.keys()
    for name, weight in trainable.items():
        weight.data.copy_(weights[name])
    teacher = copy.deepcopy(policy) if form in ("flowbalance", "flowbalance_paper") else reference
    return Plain(form, policy, reference, teacher, head, recipe.rollout.temperature, TOP_K, KL_CAP), trainable


def relative_error(ours, expected):
    ours, expected = (torch.cat([side[name].flatten() for name in sorted(expected)]) for side in (ours, expected))
    assert expected.norm() > 0
    return float((ours - expected).norm() / expected.norm())


def gradient_error(ranks, recipe, form, waves=1):
    """At the second step, when the policy has left the reference. Returns the error and the step's metrics."""
    ranks.start(recipe)
    take_step(ranks, 1, make_groups(1, own_context=form == "opsd"))
    plain, trainable = make_plain(recipe, form, saved(ranks, "weights"))
    groups = make_groups(2, own_context=form == "opsd")
    metrics = take_step(ranks, 2, groups, waves)
    plain.score(groups)
    metrics["expected_loss"] = plain.backward(groups, step=2)
    return relative_error(saved(ranks, "exp_avg"), {name: w.grad for name, w in trainable.items()}), metrics
