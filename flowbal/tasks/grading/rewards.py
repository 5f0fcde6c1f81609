"""What the recipe's `reward` may name."""

import importlib.util
import inspect
from collections.abc import Callable
from pathlib import Path

from flowbal.errors import InputError, blaming
from flowbal.plugins import load_plugin
from flowbal.records import Problem

RewardFunction = Callable[[str, Problem], float]

BUILT_IN = {
    "math": "flowbal.tasks.grading.equivalence:math_reward",
    "last_number": "flowbal.tasks.grading.numerals:last_number_reward",
}


def check_reward(reward: str) -> None:
    """Refuses what cannot name a reward function, without running any of its code."""
    if reward in BUILT_IN:
        return
    location, _, name = reward.rpartition(":")
    if not location or not name.isidentifier():
        from flowbal.recipe.messages import suggest  # pydantic would triple a worker's start-up

        raise InputError(
            f"reward: {reward!r} is not {', '.join(BUILT_IN)}, file.py:function or module:function"
            + suggest(reward, BUILT_IN)
        )
    if location.endswith(".py"):
        if not Path(location).is_file():
            raise InputError(f"reward: no such file: {location}")
    elif not (package := location.partition(".")[0]) or not importlib.util.find_spec(package):
        raise InputError(f"reward: no such module: {location}")


def load_reward(reward: str) -> RewardFunction:
    function = load_plugin(BUILT_IN.get(reward, reward), "reward")
    if not callable(function):
        raise InputError(f"reward: {reward} is not a function")
    if reward not in BUILT_IN:
        with blaming(f"reward: {reward} must take (response, problem), with the gold in problem.answer", TypeError):
            inspect.signature(function).bind("", None)
        return function
    return lambda text, problem: _follows_rules(text, problem) if problem.environment else function(text, problem)


def _follows_rules(response: str, problem: Problem) -> float:
    from flowbal.tasks.steps import solution_in

    return float(solution_in(response, problem) is not None)
