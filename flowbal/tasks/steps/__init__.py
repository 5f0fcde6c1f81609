"""Step-wise tasks: an interface, three environments, their files and their prompts."""

import functools

from flowbal.plugins import load_subclass
from flowbal.records import Problem
from flowbal.tasks.grading.extract import after_thinking
from flowbal.tasks.steps.base import Environment, Walk
from flowbal.tasks.steps.blocksworld import BlocksWorld
from flowbal.tasks.steps.game24 import Game24
from flowbal.tasks.steps.prontoqa import PrOntoQA

__all__ = ["BUILT_IN", "Environment", "Walk", "environment_of", "find_environment", "solution_in"]

BUILT_IN: dict[str, type[Environment]] = {"blocksworld": BlocksWorld, "game24": Game24, "prontoqa": PrOntoQA}


@functools.cache
def find_environment(name: str) -> type[Environment]:
    return BUILT_IN.get(name) or load_subclass(name, Environment, "environment")


def environment_of(problem: Problem) -> Environment:
    return find_environment(problem.environment)(**problem.extra["spec"])


def solution_in(response: str, problem: Problem) -> str | None:
    """The steps of a free response in their standard spelling, if they solve the problem."""
    environment = environment_of(problem)
    walk = environment.replay(after_thinking(response).split("\n"))
    return "\n".join(walk.actions) if environment.is_success(walk) else None
