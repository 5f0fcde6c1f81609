"""A tree small enough to enumerate, and ways to answer a step-wise algorithm's queries without Ray."""

import math
from pathlib import Path

import numpy as np

from flowbal import Environment, Problem
from flowbal.recipe.loader import load_recipe
from flowbal.records import Group
from flowbal.rollout.steps.exploring import Explorer, Memory
from flowbal.rollout.steps.groups import fill
from flowbal.rollout.steps.walker import Walker

REWARDS = {"aa": 101, "ab": 1, "ac": 8, "ba": 2, "bba": 40, "bbb": 5, "caa": 20}
TREE = Problem("tree", "", "", "a\na", extra={"spec": {}}, environment=f"{Path(__file__)}:Tree")
LORA = "model.lora={rank: 4, alpha: 8}"


class Tree(Environment):
    """A state is its whole history."""

    rules, statement, start, max_steps, shots = "Walk.", "Go.", "", 3, 0

    @classmethod
    def generate(cls, random, subset, split):
        return {}

    def actions(self, state):
        return sorted({leaf[len(state)] for leaf in REWARDS if leaf.startswith(state) and leaf != state})

    def after(self, state, action):
        return state + action

    def solved(self, state):
        return state == "aa"

    def describe(self, state):
        return f"[{state}]"

    def log_reward(self, walk, solved, reference, task):
        return math.log(REWARDS[walk.state])


def make_recipe(*overrides):
    settings = {"steps": 1, "output_dir": "unused", "model": {"name": "unused"}, "data": {"train": "unused"}}
    return load_recipe(settings | {"method": {"name": "for"}, "rollout": {"responses_per_prompt": 4}}, overrides)


def answer_with(function, plan, asked=None):
    """Runs a plan to its end. `asked` collects each round's queries."""
    answers = None
    try:
        while True:
            queries = plan.send(answers)
            answers = [function(query) for query in queries]
            if asked is not None:
                asked.append(queries)
    except StopIteration as stop:
        return stop.value


class Spelling:
    """Stands in for the oracle's tokenizer, with a token for each character."""

    def __init__(self):
        self.responses = {}

    def prompt_tokens(self, text):
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    line_tokens = prompt_tokens


def make_group(recipe, function, step=1, memory=None, problem=TREE, index=None):
    group = Group(step - 1 if index is None else index, problem, np.zeros(1, np.int32))
    explorer = Explorer(recipe, Walker(problem, recipe), memory or Memory(), step, group.index)
    answer_with(function, fill(group, explorer, Spelling(), compare=False))
    return group


def state_in(prompt):
    return prompt.rpartition("[")[2].partition("]")[0]
