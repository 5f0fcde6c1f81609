"""The rules, the public files, and files that are wrong."""

import functools
import json
import math
import re
from pathlib import Path
from random import Random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowbal
from flowbal.cli import main
from flowbal.recipe.data import Source
from flowbal.rollout.steps.walker import Walker
from flowbal.tasks.grading.rewards import load_reward
from flowbal.tasks.steps import Walk, environment_of
from flowbal.tasks.steps.blocksworld import BlocksWorld
from flowbal.tasks.steps.game24 import Game24
from flowbal.tasks.steps.prontoqa import PrOntoQA
from tests.steps.support import make_recipe

JUGS = Path(__file__).parents[2] / "examples" / "water_jugs.py"
PDDL = """(define (problem p) (:domain blocksworld-4ops) (:objects a b c)
(:init (handempty) (ontable a) (on b a) (clear b) (ontable c) (clear c)) (:goal (and (on a c))))"""
PLAN = "(unstack b a)\n(put-down b)\n(pick-up a)\n(stack a c)\n"
PROOF = {
    "question": "Tabbies are cats. Every cat is not loud. Sheep are loud. Tom is a tabby.",
    "query": "True or false: Tom is loud.",
    "chain_of_thought": ["Tom is a tabby.", "Tabbies are cats.", "Tom is a cat.", "Every cat is not loud.", "..."],
    "answer": "False",
}


def load(path, role=None, **settings):
    return flowbal.load_problems(Source(source=str(path), **settings), role).problems


def uniform_accuracy(problems, samples):
    return 100 * fmean(1 - (1 - environment_of(problem).chance()) ** samples for problem in problems)


def assert_only_the_gold_steps_solve(problem, gold):
    environment = environment_of(problem)
    assert environment.is_success(environment.replay(gold))
    for i in range(len(gold)):
        assert not environment.is_success(environment.replay(gold[:i] + gold[i + 1 :]))
    assert not environment.is_success(environment.replay([gold[1], gold[0], *gold[2:]]))


@pytest.mark.parametrize(
    ("steps", "tests", "samples", "rate"), [(2, 15, 8, 75.4), (4, 42, 20, 35.2), (6, 99, 40, 14.2)]
)
def test_blocksworlds_public_plans_splits_and_uniform_rates(shared_data, steps, tests, samples, rate):
    path = shared_data / "blocksworld" / f"step_{steps}.json"
    shortest = {problem.id: problem.solution for problem in load(path.with_name("instances.jsonl"))}
    for problem, (_, plan, _) in zip(load(path), json.loads(path.read_text()), strict=True):
        assert_only_the_gold_steps_solve(problem, plan.split("\n")[:-1])
        assert len(shortest[problem.id].split("\n")) == steps
    assert (len(load(path, "train")), len(load(path, "eval"))) == (15, tests)
    assert uniform_accuracy(load(path, "eval"), samples) == pytest.approx(rate, abs=0.05)


def test_game24s_splits_uniform_rates_and_offline_rows(shared_data):
    path = shared_data / "game24" / "24.csv"
    assert [int(problem.id) for problem in load(path, "train")] == [*range(1, 11), *range(901, 911)]
    tests = load(path, "eval", subset="whole-numbers")
    assert [int(problem.id) for problem in tests] == list(range(911, 1011))
    assert [uniform_accuracy(tests, n) for n in (20, 100)] == pytest.approx([20.7, 57.1], abs=0.05)
    assert flowbal.load_problems(Source(source=str(path), subset="whole-numbers")).unusable == {"no solution": 16}
    offline = load(path.with_name("train.json"), "train")
    assert {problem.problem for problem in offline} == {problem.problem for problem in load(path, "train")}
    solved = [actions[-1].endswith("(left: 24)") for problem in offline for actions in problem.extra["offline"]]
    assert sum(solved) == 688 - 4 + 2  # those rewarded, less the illegal, and those wrongly marked as failures


def test_prontoqas_proofs_splits_and_target(shared_data):
    path = shared_data / "prontoqa" / "345hop_random_true.json"
    for problem, row in zip(load(path), json.loads(path.read_text()).values(), strict=True):
        chain, environment = row["test_example"]["chain_of_thought"], environment_of(problem)
        assert list(map(environment.describe, environment.replay(chain[1::2]).states)) == chain[::2]
        assert_only_the_gold_steps_solve(problem, chain[1::2])
    assert [len(load(path, split=split)) for split in ("all", "train", "test", "ood")] == [500, 50, 120, 120]
    assert load(path, "eval") == load(path.with_name("in_distribution.jsonl"), "eval")
    assert load(path, split="ood") == load(path.with_name("ood.jsonl"), "eval")

    def mass(environment, walk):
        if options := environment.options(walk):
            return sum(mass(environment, environment.take(walk, action)) for action in options)
        return math.exp(environment.log_reward(walk, False, [], None))

    shares = [100 / mass(own, Walk((own.start,))) for own in map(environment_of, load(path, "eval"))]
    assert fmean(shares) == pytest.approx(0.038, abs=0.0005)
    assert fmean(1 - (1 - share) ** 32 for share in shares) == pytest.approx(0.70, abs=0.005)


def towers(random, blocks):
    order = random.sample(blocks, len(blocks))
    return {b: under if random.random() < 0.7 else "table" for under, b in zip(["table", *order], order, strict=False)}


@given(st.integers(0, 10**6))
def test_the_planner_finds_a_shortest_plan(seed):
    random = Random(seed)
    blocks = list("pqrst"[: random.randint(2, 5)])
    goal = {block: under for block, under in towers(random, blocks).items() if random.random() < 0.7}
    world = BlocksWorld(towers(random, blocks), goal)
    reached, steps = {world.start}, 0
    while not any(map(world.solved, reached)):
        reached |= {world.after(state, action) for state in reached for action in world.actions(state)}
        steps += 1
    assert len(world.solution()) == steps


@pytest.mark.parametrize("seed", range(5))
def test_planbenchs_largest_size_is_planned(seed):
    random, blocks = Random(seed), [f"b{i}" for i in range(15)]
    world = BlocksWorld(towers(random, blocks), towers(random, blocks))
    assert world.is_success(world.replay(world.solution()))


def test_plans_and_pddl_are_read_as_users_keep_them(tmp_path):
    (tmp_path / "instances").mkdir()
    (tmp_path / "instances" / "one.pddl").write_text(f"; a comment (\n{PDDL.upper()}", encoding="utf-16")
    (tmp_path / "instances" / "domain.pddl").write_text("(define (domain d))")
    (tmp_path / "data" / "lists").mkdir(parents=True)
    colours = "(unstack blue red)\n(put-down blue)\n(pick-up red)\n(stack red orange)"
    (listing := tmp_path / "data" / "lists" / "mine.json").write_text(
        json.dumps([["instances/one.pddl", plan, 4] for plan in (PLAN, colours)])
    )
    problems = [*load(listing, "eval"), *load(tmp_path / "instances"), *load(tmp_path / "instances" / "one.pddl")]
    assert [problem.solution for problem in problems] == [
        "unstack blue from red\nput down blue\npick up red\nstack red on orange"
    ] * 4
    assert problems[0].id != problems[1].id


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.json",
            [["one.pddl", PLAN.replace("put-down b", "stack b b"), 4]],
            "one.pddl: its plan is not valid: step 2",
        ),
        ("a.json", [["one.pddl", "(unstack b a)", 1]], "one.pddl: its plan is not valid: it ends before the goal"),
        ("a.json", [["one.pddl", PLAN, 6]], "one.pddl: its length is given as 6"),
        ("a.json", [["one.pddl", PLAN, 4], ["two.pddl", PLAN, 4]], "two.pddl: there is no such PDDL file"),
        ("a.json", [["one.pddl", PLAN, 4], {"path": 7}], "7: there is no such PDDL file"),
        ("b.pddl", PDDL[:-2], "b.pddl: it needs an :init, then a :goal, and balanced"),
        (
            "b.pddl",
            PDDL.replace("(ontable a)", "(on a b)").replace("(clear b)", ""),
            "b.pddl: in the initial state, the tow",
        ),
        (
            "b.pddl",
            PDDL.replace("(ontable c)", "(on c a)"),
            "b.pddl: in the initial state, blue is on red, which has no",
        ),
        ("b.pddl", PDDL.replace("(clear c)", "(clear a)"), "b.pddl: red is said to be clear"),
        ("b.pddl", PDDL.replace("(on a c)", "(craves a c)"), "b.pddl: (craves a c) is not one of the facts"),
        ("b.pddl", PDDL.replace("(on a c)", "(on d c)"), "b.pddl: the goal names yellow"),
        ("b.pddl", PDDL.replace("(on a c)", "(not (on b a))"), "b.pddl: it may hold only plain facts"),
        ("b.pddl", "", "b.pddl: it needs an :init"),
        ("d.jsonl", json.dumps({"answer": "True"}) + "\n" + json.dumps(PROOF), "1: the question must end"),
        ("c.csv", "Rank,Puzzles\n1,1 1 4 6\n2,1 1 4", "2: a puzzle has four numbers, not 3"),
        ("c.csv", "Rank,Puzzles\n7,1 J 4 6", "7: '1 J 4 6' is not a list of whole numbers"),
        ("d.jsonl", PROOF | {"answer": "True"}, "1: its answer is True, but its proof gives False"),
        ("d.jsonl", PROOF | {"chain_of_thought": ["", "Sheep are loud."]}, "1: its proof does not follow"),
        ("d.jsonl", PROOF | {"question": "Cats purr. Tom is a cat.", "id": "x"}, "x: 'Cats purr.' is not a rule"),
        ("d.jsonl", PROOF | {"query": ""}, "1: the question must end with a claim"),
    ],
)
def test_a_malformed_file_is_refused_with_its_name_and_the_problems(tmp_path, capsys, name, content, message):
    (tmp_path / "one.pddl").write_text(PDDL)
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    assert main(["data", str(tmp_path / name)]) == 2
    assert f"{tmp_path / name}: problem {message}" in capsys.readouterr().err


def test_categories_match_whole_and_in_any_number():
    rules = "Prime numbers are prime. Every prime is odd. Mersenne primes are prime numbers. Wumpuses are impuses."
    world = PrOntoQA(f"{rules} Impuses are carnivorous. 7 is a Mersenne prime.", "True or false: 7 is odd.")
    assert list(world.effects.values()) == [
        ("a prime number", "prime"),
        ("a prime", "odd"),
        ("a mersenne prime", "a prime number"),
        ("a wumpus", "an impus"),
        ("an impus", "carnivorous"),
    ]
    assert world.solution() is None


def test_game24_is_exact():
    assert Game24([3, 3, 8, 8]).solution()[-1] == "8 / 1/3 = 24 (left: 24)"
    assert Game24([3, 3, 8, 8], "whole-numbers").solution() is None


@pytest.mark.parametrize(
    ("settings", "solved", "reward"),
    [
        ("{}", True, 100 + 1.5 * (0.5 + 0.25 + 10)),
        ("{}", False, 1.5 * (0.5 + 0.25 + 10)),
        ("{reference_weight: 0}", False, 4),
        ("{reference_weight: 0, progress_reward: 10, failure_reward: 0.5}", False, 4 + 5 + 0.5),
    ],
)
def test_blocksworlds_reward(settings, solved, reward):
    spec = {"supports": {"p": "table", "q": "p", "r": "table", "s": "table"}, "goal": {"p": "r", "s": "table"}}
    problem = flowbal.Problem("", "", "", extra={"spec": spec}, environment="blocksworld")
    walker = Walker(problem, make_recipe(f"task={settings}"))
    assert walker.environment.log_reward(walker.start, solved, [-2, -4, 0], walker.task) == pytest.approx(
        math.log(reward)
    )


@pytest.mark.parametrize("task", ["blocksworld", "game24", "prontoqa", f"{JUGS}:WaterJugs"])
def test_generated_splits_are_apart_and_no_example_is_one_of_their_problems(task):
    problems = load(task)
    assert len({problem.problem for problem in problems}) == len(problems) >= 300
    opening = Walker(problems[0], make_recipe("method={name: cot, shots: 15}")).prompts.opening
    assert opening.count("Step 1:") == 15
    assert not any(f"{problem.problem}\n" in opening for problem in problems)
    assert all(load_reward("math")(problem.solution, problem) == 1 for problem in problems[::30])


def test_the_example_environment_is_short():
    assert len(JUGS.read_text().splitlines()) < 60


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("Sure!\n1. Unstack the blue block from on top of the red block\n2. Put down blue.\n3. PICK UP RED\n{}", 1),
        (PLAN, 1),
        ("I need to stack red on orange.\n" + PLAN, 1),
        ("**Step 1:** unstack blue from red\nThen put the blue block down\n- Pick a red one up\nPut red on orange", 1),
        ("<think>\nstack red on blue\n</think>\n" + PLAN, 1),
        ("<think>\n" + PLAN, 0),
        ("pick up red\n" + PLAN, 0),
        ("pick up orange\nput down orange\n" + PLAN, 0),
    ],
)
def test_a_free_response_is_graded_by_the_rules(tmp_path, response, reward):
    (tmp_path / "one.pddl").write_text(PDDL)
    grade = functools.partial(load_reward("math"), problem=load(tmp_path / "one.pddl")[0])
    assert grade(re.sub("{}", "4. stack red on orange", response)) == reward


def test_a_column_called_environment_is_only_data(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"problem": "1 + 1", "answer": "2", "environment": "x.py:Y"}))
    assert load(tmp_path / "a.jsonl")[0].environment == ""


@pytest.mark.parametrize(
    "row",
    [
        {"question": "1 + 1", "query": "sum", "chain_of_thought": "add", "answer": "2"},
        {"problem": "1 + 1", "answer": "2", "pddl": "none"},
        {"question": "1 + 1", "puzzles": "yes", "solution": "2"},
    ],
)
def test_an_ordinary_file_with_such_columns_stays_ordinary(tmp_path, row):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert [(problem.problem, problem.answer) for problem in load(tmp_path / "a.jsonl")] == [("1 + 1", "2")]


def test_only_the_papers_ranks_split_a_list_of_puzzles_and_the_summary_says_so(tmp_path):
    (path := tmp_path / "a.csv").write_text("Rank,Puzzles\n1,1 1 4 6\n20,1 2 3 4\n")
    assert len(load(path, "train")) == 2
    path.write_text("Rank,Puzzles\n1.0,1 1 4 6\n20.0,1 2 3 4\n911.0,6 6 6 6\n")
    assert "1 problems from 3 rows, 2 in other splits" in flowbal.load_problems(path, "eval").summary()


def test_a_planners_output_may_have_comments_letters_without_colours_and_detours(tmp_path):
    (tmp_path / "one.pddl").write_text(re.sub(r" c\b", " m", PDDL))
    plan = "(pick-up m)\n(put-down m)\n" + PLAN.replace("a c", "a m") + "; cost = 6 (unit cost)"
    (tmp_path / "a.json").write_text(json.dumps([["one.pddl", plan, 6]]))
    assert environment_of(load(tmp_path / "a.json")[0]).max_steps == 4


def test_written_steps_are_matched_whole_and_in_latex():
    jugs = environment_of(load(f"{JUGS}:WaterJugs")[0])
    jugs.actions = lambda _: ["add 1", "add 10", "add"]
    assert [jugs.parse(None, line) for line in ("Add 10.", "add 1", "readd 1")] == ["add 10", "add 1", None]
    assert Game24([1, 1, 4, 6]).replay([r"$4 \times 6 = 24$", r"\(1 \div 1 = 1\)", "1\xa0x 24 = 24"]).state == (24,)


def test_an_illegal_step_has_a_reward_in_any_environment():
    walker = Walker(load(f"{JUGS}:WaterJugs")[0], make_recipe("task.progress_reward=1"))
    failed = walker.environment.take(walker.start, "drink")
    assert walker.environment.log_reward(failed, False, [], walker.task) == math.log(4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self.statement =", "self.intro =", "WaterJugs: 'WaterJugs' object has no attribute 'statement'"),
        ("goal, (0, 0)", "goal, [0, 0]", "WaterJugs: unhashable type: 'list'"),
        ("random.randint(3, 30)", "5", "it has none left for train"),
        ("def solved", "def done", "lacks solved"),
    ],
)
def test_a_mistake_in_an_environment_is_named(tmp_path, capsys, old, new, message):
    (tmp_path / "jugs.py").write_text(JUGS.read_text().replace(old, new))
    assert main(["data", f"{tmp_path}/jugs.py:WaterJugs"]) == 2
    assert message in capsys.readouterr().err
