"""A reward of your own: the math grader's verdict, less a little for a long response.

flowbal grade responses.jsonl --reward examples/custom_reward.py:concise
flowbal train RECIPE reward=examples/custom_reward.py:concise
"""

from flowbal import Problem
from flowbal.tasks.grading.equivalence import math_reward

DEFAULT_BUDGET_WORDS = 500
MAX_PENALTY = 0.25  # a reward of 0.5 or more counts as correct, so a right answer stays right


def concise(response: str, problem: Problem) -> float:
    budget = int(problem.extra.get("budget_words") or DEFAULT_BUDGET_WORDS)  # `extra` has the row's other columns
    overrun = max(0, len(response.split()) - budget) / budget
    return math_reward(response, problem) * (1 - MAX_PENALTY * min(1, overrun))
