"""Flow of Reasoning's loss, and where its trajectories come from."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import flowbal
from flowbal.methods import Outcome, Policy, Scores, build_method
from flowbal.recipe.data import Source
from flowbal.records import Group, Trajectory
from flowbal.rollout.steps.exploring import Memory
from flowbal.rollout.steps.oracle import together
from tests.steps.support import REWARDS, TREE, answer_with, make_group, make_recipe, state_in

PLAIN = "method={epsilon: 0, temperature: 1, replay: 0, local_search_tries: 0, beta: 1}"


def example(*overrides, head=None):
    """Two actions at the root, three after the first and two after the second."""
    scores = torch.tensor([-1, -2, -0.5, -1.5, -3, -2, -2.0], requires_grad=True)
    root, first, second = [0, 1], [2, 3, 4], [5, 6]
    ways = [(101, [(0, root), (2, first)]), (1, [(0, root), (3, first)]), (2, [(1, root), (5, second)])]
    trajectories = [Trajectory([str(reward)], False, math.log(reward), choices) for reward, choices in ways]
    method = build_method(make_recipe(PLAIN, *overrides).method)
    outcome = Outcome(1, [0] * 7, [1] * 7, [None] * 7, trajectories)
    assert method.needs(outcome).policy == list(range(7))
    return method.loss(Scores(outcome, {}, {}), {i: Policy(scores[i : i + 1], head) for i in range(7)})


def test_the_worked_example():
    loss = example()
    logprobs = loss.terms["policy/trajectory_logprob"]
    assert logprobs.tolist() == pytest.approx([-0.6848, -1.6848, -2.0064], abs=1e-4)
    assert (loss.total.item(), loss.terms["loss/log_z"].item()) == pytest.approx((2.3179, 3.2281), abs=1e-4)
    assert torch.autograd.grad(loss.total, logprobs)[0].tolist() == pytest.approx([-1.3812, 1.0289, 0.3524], abs=1e-4)
    assert example("method.beta=2").total.item() == pytest.approx(12.5772, abs=1e-4)
    balance = example("method={loss: balance, log_z_start: 3}", head=torch.tensor(2.0))
    assert balance.total.item() == pytest.approx(5.4575, abs=1e-4)


@pytest.mark.parametrize(("loss", "beta"), [("variance", 1), ("variance", 2), ("balance", 1)])
def test_a_tabular_policy_reaches_the_reward_distribution(loss, beta):
    """With tempering, epsilon, replay and local search all on."""
    recipe, memory = make_recipe("steps=500", f"method={{loss: {loss}, beta: {beta}}}"), Memory()
    method, log_z = build_method(recipe.method), torch.zeros((), requires_grad=True)
    table = {leaf[:n]: torch.zeros(1, requires_grad=True) for leaf in REWARDS for n in range(1, len(leaf) + 1)}
    adam = torch.optim.Adam([*table.values(), log_z])
    for step in range(1, recipe.steps + 1):
        group = make_group(recipe, lambda query: table[state_in(query.prompt) + query.line].item(), step, memory)
        memory.remember(group, 50)
        outcome = Outcome(step, [], [], [], group.trajectories, recipe.steps)
        names = [state_in(bytes(r.prompt.tolist()).decode()) + chr(r.tokens[0]) for r in group.responses]
        head = log_z if loss == "balance" else None
        if policy := {i: Policy(table[names[i]], head) for i in method.needs(outcome).policy}:
            adam.param_groups[0]["lr"] = 0.15 * (1 - step / recipe.steps)
            adam.zero_grad()
            method.loss(Scores(outcome, {}, {}), policy).total.backward()
            adam.step()

    def chance(name):
        siblings = [table[other].exp().item() for other in table if other[:-1] == name[:-1]]
        return table[name].exp().item() / sum(siblings) * (chance(name[:-1]) if name[1:] else 1)

    z = sum(reward**beta for reward in REWARDS.values())
    assert sum(abs(chance(leaf) - reward**beta / z) for leaf, reward in REWARDS.items()) / 2 < 0.02
    assert loss == "variance" or log_z.item() == pytest.approx(math.log(z), abs=0.05)


def leaves(group):
    return ["".join(trajectory.actions) for trajectory in group.trajectories]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("{}", [4 / 7, 2 / 7, 1 / 7]),
        ("{epsilon: 0.75}", [0.25 + 1 / 7, 0.25 + 0.5 / 7, 0.25 + 0.25 / 7]),
        ("{temperature: 0.5}", [(4 / 7 + 16 / 21) / 2, (2 / 7 + 4 / 21) / 2, (1 / 7 + 1 / 21) / 2]),
    ],
)
def test_epsilon_is_the_chance_of_a_uniform_step_and_half_the_trajectories_are_tempered(settings, expected):
    recipe = make_recipe(PLAIN, f"method={settings}", "rollout.responses_per_prompt=1024")
    group = make_group(recipe, lambda query: math.log({"a": 4, "b": 2, "c": 1}[query.line]))
    counts = Counter(leaf[0] for leaf in leaves(group))
    assert chisquare([counts[action] for action in "abc"], [1024 * share for share in expected]).pvalue > 0.001


def test_schedules_are_linear_over_the_steps_that_are_not_stars():
    options = make_recipe("method.star_steps=2").method
    assert [options.at(options.temperature, step, 6) for step in (3, 4, 5, 6)] == pytest.approx([4, 3, 2, 1])
    assert [options.stage(step) for step in (2, 3)] == ["star", "for"]
    learner = make_recipe("learner={lr: 1e-4, final_lr: 5e-5}").learner
    assert [learner.rate(step, 5) for step in (1, 2, 3, 5)] == pytest.approx([1e-4, 9.2678e-5, 7.5e-5, 5e-5], rel=1e-4)


def test_a_forced_step_is_neither_scored_nor_trained():
    def prefer_c(query):
        assert state_in(query.prompt) == ""
        return 0 if query.line == "c" else -99

    group = make_group(make_recipe(PLAIN), prefer_c)
    assert leaves(group) == ["caa"] * 4
    assert [trajectory.choices for trajectory in group.trajectories] == [[(2, [0, 1, 2])]] * 4
    assert not build_method(make_recipe().method).needs(Outcome(1, [], [], [], group.trajectories)).policy


def test_local_search_keeps_what_beats_the_best_sample_and_the_bar_stays():
    recipe = make_recipe(PLAIN, "method={local_search_tries: 60, local_search_steps: 1}")
    found = leaves(make_group(recipe, lambda query: 0 if state_in(query.prompt) + query.line in ("a", "ab") else -99))
    assert found[:4] == ["ab"] * 4
    assert set(found[4:]) == {"aa", "ac"}
    assert "ac" in found[found.index("aa") :]


def remembered(size):
    memory = Memory()
    for leaf in [*REWARDS, "ab", "aa"]:
        trajectory = Trajectory(list(leaf), False, math.log(REWARDS[leaf]), [])
        memory.remember(Group(0, TREE, None, trajectories=[trajectory]), size)
    return memory


@pytest.mark.parametrize(("priority", "weight"), [("reward", float), ("log_reward", math.log)])
def test_replay_keeps_the_best_distinct_trajectories_and_draws_by_priority(priority, weight):
    memory, kept = remembered(4), ["aa", "bba", "caa", "ac"]
    assert ["".join(actions) for actions, _ in memory.buffers["tree"]] == kept
    recipe = make_recipe(f"method={{replay: 1, priority: {priority}}}", "rollout.responses_per_prompt=1024")
    counts, weights = Counter(leaves(make_group(recipe, None, memory=memory))), [weight(REWARDS[k]) for k in kept]
    assert chisquare([counts[leaf] for leaf in kept], [1024 * w / sum(weights) for w in weights]).pvalue > 0.001


def test_delta_is_the_chance_of_replay_once_there_is_something_to_replay():
    recipe, memory = make_recipe("method.replay=0.3"), remembered(50)
    assert 40 < sum(make_group(recipe, lambda _: 0, 1, memory, index=i).replayed for i in range(200)) < 80
    assert not make_group(make_recipe("method.replay=1"), lambda _: 0).replayed


def test_offline_trajectories_come_from_the_data_or_else_from_a_solver():
    recipe = make_recipe("method={offline: true, replay: 1}", "rollout.responses_per_prompt=64")
    given = replace(TREE, extra=TREE.extra | {"offline": [["b", "a"], ["a", "c"]]})
    assert set(leaves(make_group(recipe, None, problem=given))) == {"ba", "ac"}
    puzzle = flowbal.load_problems(Source(source="game24", split="test", max_problems=1))
    group = make_group(recipe, lambda query: -900.0 * query.reference, problem=puzzle.problems[0])
    # The product of three such probabilities is far below the smallest float.
    assert {(own.solved, round(own.log_reward, 3)) for own in group.trajectories} == {(True, 4.605), (False, -2700)}


@given(st.lists(st.lists(st.lists(st.integers(), max_size=3), max_size=4), max_size=5))
def test_plans_run_in_lockstep_and_each_gets_its_own_answers(scripts):
    def plan(rounds):
        answers = []
        for queries in rounds:
            answers.append((yield queries))
        return answers

    asked = []
    results = answer_with(lambda query: -query, together(map(plan, scripts)), asked)
    assert results == [[[-query for query in queries] for queries in rounds] for rounds in scripts]
    assert len(asked) == max(map(len, scripts), default=0)
