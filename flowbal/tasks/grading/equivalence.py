"""The `math` reward."""

from flowbal.records import Problem
from flowbal.tasks.grading.extract import after_thinking, last_boxed


def math_reward(response: str, problem: Problem) -> float:
    return float(last_boxed(after_thinking(response)) == problem.answer)
