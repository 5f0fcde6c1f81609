"""Step-wise tasks: an interface, three environments, their files and their prompts."""

import functools
import inspect

from flowbal.errors import InputError
from flowbal.plugins import load_plugin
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
    kind = BUILT_IN.get(name) or load_plugin(name, "environment")
    if not (isinstance(kind, type) and issubclass(kind, Environment)):
        raise InputError("it is not a subclass of flowbal.Environment")
    if inspect.isabstract(kind):
        raise InputError(f"it lacks {' and '.join(sorted(kind.__abstractmethods__))}")
    return kind


def environment_of(problem: Problem) -> Environment:
    return find_environment(problem.environment)(**problem.extra["spec"])


def solution_in(response: str, problem: Problem) -> str | None:
    """The steps of a free response in their standard spelling, if they solve the problem."""
    environment = environment_of(problem)
    walk = environment.replay(after_thinking(response).split("\n"))
    return "\n".join(walk.actions) if environment.is_success(walk) else None
