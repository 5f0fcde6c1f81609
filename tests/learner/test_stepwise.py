"""Step-wise gradients on real DeepSpeed ranks, against one candidate at a time through stock transformers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from flowbal.records import Group, Problem, Response, Trajectory
from tests.learner.harness import BARE, make_plain, relative_error, saved, take_step
from tests.support import tiny

METHODS = {
    "variance": "{name: for, beta: [1, 3]}",
    "balance": "{name: for, beta: [1, 3], loss: balance, log_z_start: 1, log_z_speed: 10}",
    "sft": "{name: sft}",
    "ppo": "{name: ppo, sft_steps: 0, kl_coef: 0.3}",
}
WAYS = [[(0, [0, 1]), (2, [2, 3, 4])], [(0, [0, 1]), (4, [2, 3, 4])], [(1, [0, 1])], [(1, []), (5, [])]]


def make_groups(step):
    random, groups = np.random.default_rng(step), []

    def tokens(count):
        return random.integers(0, 80, count).astype(np.int32)

    opening = tokens(9)
    for place in range(4):
        states = [np.concatenate([opening, tokens(random.integers(1, 8))]) for _ in range(3)]
        group = Group(4 * (step - 1) + place, Problem("", "", ""), states[0])
        for state in (0, 0, 1, 1, 1, 2):
            own = tokens(random.integers(1, 6))
            group.responses.append(Response(own, np.empty(0, np.float32), 0 * own, True, prompt=states[state]))
        group.trajectories = [Trajectory([str(i)], i % 3 == 0, random.normal(), way) for i, way in enumerate(WAYS)]
        groups.append(group)
    return groups


def plain_loss(form, plain, weights, group):
    """The sum of the group's losses, and its share of the divisor."""

    def score(model, index):
        response = group.responses[index]
        ids = torch.tensor([[*response.prompt, *response.tokens]])
        logprobs = model(ids).logits[0, len(response.prompt) - 1 : -1].log_softmax(-1)
        return logprobs[range(len(response.tokens)), response.tokens].sum()

    def step(model, taken, legal):
        return score(model, taken) - (torch.stack([score(model, i) for i in legal]).logsumexp(0) if legal else 0)

    def value(index):
        hidden = plain.policy.model(torch.tensor([[*group.responses[index].prompt]])).last_hidden_state[0, -1]
        head = weights["method_head.linear.weight"], weights["method_head.linear.bias"]
        return 10 * F.linear(hidden / hidden.norm(), *head)[0]

    if form == "sft":
        return -sum(score(plain.policy, i) for i in range(6)), sum(len(r.tokens) for r in group.responses)
    if form == "ppo":
        total, choices = 0, [(own.solved, choice) for own in group.trajectories for choice in own.choices]
        for solved, choice in choices:
            logprob, error = step(plain.policy, *choice), float(solved) - value(choice[0])
            gap = step(plain.reference, *choice).detach() - logprob
            total += -error.detach() * (logprob - logprob.detach()).exp() + 0.3 * (gap.exp() - 1 - gap) + error**2 / 2
        return total, len(choices)
    phi = torch.stack([2 * t.log_reward - sum(step(plain.policy, *c) for c in t.choices) for t in group.trajectories])
    return (phi.var(correction=0) if form == "variance" else (1 + value(0) - phi).square().mean()), 1


@pytest.mark.parametrize(("count", "stage", "tokens"), [(1, 1, 4096), (2, 2, 100), (2, 3, 20)])
@pytest.mark.parametrize("form", METHODS)
def test_the_gradient_is_the_plain_one_whether_or_not_a_group_is_divided(ranks, tiny_model, form, count, stage, tokens):
    layout = f"learner={{zero_stage: {stage}, micro_batch_tokens: {tokens}, lr: 0.01}}"
    overrides = f"method={METHODS[form]}", "reward=math", "rollout.temperature=1", "model.lora.rank=3", layout
    recipe = tiny.recipe(tiny_model, "unused", *BARE, *overrides)
    ranks[count].start(recipe)
    take_step(ranks[count], 1, make_groups(1))
    plain, weights = make_plain(recipe, form, saved(ranks[count], "weights"))
    metrics = take_step(ranks[count], 2, make_groups(2))
    totals, divisors = zip(*(plain_loss(form, plain, weights, group) for group in make_groups(2)), strict=True)
    (loss := sum(totals) / sum(divisors)).backward()
    assert relative_error(saved(ranks[count], "exp_avg"), {name: w.grad for name, w in weights.items()}) < 1e-5
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert form == "ppo" or ("time/score" in metrics) == (tokens == 20 and form != "sft")
