"""Tree of Thoughts, RAP and predicted transitions, with scripted answers."""

from random import Random

import pytest

import flowbal
from flowbal.rollout.steps.search import rap, tree_of_thoughts
from flowbal.rollout.steps.walker import Walker
from flowbal.tasks.steps.prompts import JUDGE
from tests.steps.support import TREE, answer_with, make_recipe, state_in

# The first step of the best path looks worst, and the solution's second step too.
SCORES = {"a": -1, "b": -2, "c": -3, "aa": -9, "ab": -4, "ac": -5, "ba": -7, "bb": -6, "bba": -1, "bbb": -2}


def scripted(query):
    """Half of a step's score is its log-prob, and half the judgement."""
    action = query.prompt.split("\n")[-2][-1] if query.prompt.endswith(JUDGE) else query.line
    return SCORES.get(state_in(query.prompt) + action, 0) / 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("{name: tot}", "caa"),
        ("{name: tot, beam: 2}", "ab"),
        ("{name: tot, search: dfs}", "caa"),
        ("{name: tot, search: dfs, beam: 4}", "ab"),
        ("{name: tot, search: dfs, children: 2}", "ab"),
        ("{name: rap, iterations: 1}", "ab"),
        ("{name: rap, iterations: 3}", "caa"),
    ],
)
def test_a_search_returns_its_best_finished_path(options, expected):
    recipe = make_recipe(f"method={options}")
    search = rap if recipe.method.name == "rap" else tree_of_thoughts
    assert "".join(answer_with(scripted, search(Walker(TREE, recipe), recipe.method)).actions) == expected


def test_rap_prefers_the_goal_to_good_scores():
    recipe = make_recipe("method={name: rap, iterations: 40}")
    flat = answer_with(lambda query: scripted(query) / 10, rap(Walker(TREE, recipe), recipe.method))
    assert flat.actions == ("a", "a")


@pytest.mark.parametrize("task", ["blocksworld", "prontoqa"])
def test_a_predicted_state_steers_the_walk_but_cannot_win_it(task):
    problem = flowbal.load_problems(task).problems[0]
    walker, gold = Walker(problem, make_recipe("task.transitions=predicted")), problem.solution.split("\n")
    environment, asked = walker.environment, []
    truth = environment.replay(gold)

    def honest(query):
        assert query.reference
        assert query.sampling.temperature == 0
        return environment.describe(truth.states[len(asked) + 1])

    assert answer_with(honest, walker.follow(gold), asked) == truth
    wishful = answer_with(lambda _: environment.describe(truth.state), walker.follow(gold))
    assert (len(wishful.actions), environment.is_success(wishful), walker.solved(wishful)) == (1, True, False)
    assert answer_with(lambda _: "no idea", walker.follow(gold)).states[1:] == (None,)


def test_a_written_step_gets_the_programs_arithmetic_and_an_illegal_one_fails():
    problem = flowbal.Problem("", "", "", extra={"spec": {"numbers": [1, 1, 4, 6]}}, environment="game24")
    walker, lines = Walker(problem, make_recipe()), iter(["6 x 4 = 25 (left: 25)", "7 + 1 = 8"])
    walk = answer_with(lambda _: next(lines), walker.finish(walker.start, Random(0), walker.sampling))
    assert walk.actions == ("6 * 4 = 24 (left: 1 1 24)", "7 + 1 =")
    assert walk.state is None
