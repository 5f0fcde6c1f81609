"""Game24: combine four numbers into 24. The arithmetic is exact, and is never the model's."""

import functools
import operator
import re
from collections.abc import Sequence
from fractions import Fraction
from itertools import permutations
from random import Random
from typing import Any

from flowbal.tasks.steps.base import Environment

TARGET = 24
WHOLE = "whole-numbers"
OPERATIONS: dict[str, Any] = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": Fraction}
SPELLINGS = {
    "*": r"\\times|\\cdot|[x\N{MULTIPLICATION SIGN}]",
    "/": r"\\div|\N{DIVISION SIGN}",
    "-": r"[\N{MINUS SIGN}\N{EN DASH}]",
    " ": r"[\s()$]+",
}
NUMBER = r"-?\d{1,20}(?:[./]\d{1,20})?"
STEP = re.compile(rf"(?<![\d./])({NUMBER}) *([-+*/]) *({NUMBER}) *=")

State = tuple[int | Fraction, ...]  # in order; whole numbers are plain ints, which are ten times as fast


class Game24(Environment):
    rules = f"Make {TARGET} from the numbers. Each step combines two of those left with +, -, * or /."
    policy, sees, shots, reference_weight = "write", "history", 5, 1.0
    statement, max_steps = f"Target: {TARGET}.", 3

    def __init__(self, numbers: Sequence[int], subset: str | None = None) -> None:
        if subset not in (None, WHOLE):
            raise ValueError(f"its only subset is {WHOLE}")
        if len(numbers) != 4:
            raise ValueError(f"a puzzle has four numbers, not {len(numbers)}")
        self.start, self.subset = tuple(sorted(numbers)), subset

    @classmethod
    def generate(cls, random: Random, subset: str | None, split: str) -> dict[str, Any]:
        largest = random.randint(14, 20) if split == "example" else random.randint(1, 13)  # no card is above 13
        return {"numbers": sorted([largest, *(random.randint(1, 13) for _ in range(3))]), "subset": subset}

    def actions(self, state: State) -> list[str]:
        return list(_moves(state, self.subset == WHOLE))

    def after(self, state: State, action: str) -> State:
        return _moves(state, self.subset == WHOLE)[action]

    def solved(self, state: State) -> bool:
        return state == (TARGET,)

    def describe(self, state: State) -> str:
        return " ".join(map(str, state))

    def solution(self) -> Sequence[str] | None:
        return _way(self.start, self.subset == WHOLE)

    def parse(self, state: State, line: str) -> str | None:
        for sign, spellings in SPELLINGS.items():
            line = re.sub(spellings, sign, line)
        if not (match := STEP.search(line)):
            return None
        try:
            first, sign, second = Fraction(match[1]), match[2], Fraction(match[3])
        except ZeroDivisionError:
            return match[0]
        written = f"{first} {sign} {second} ="
        return next((action for action in self.actions(state) if action.startswith(written)), written)


@functools.lru_cache(1 << 18)
def _way(state: State, whole: bool) -> tuple[str, ...] | None:
    """Puzzles have most of their later states in common."""
    if len(state) == 1:
        return () if state == (TARGET,) else None
    if len(state) == 2 and not any(map(_gives_target, (state, state[::-1]))):
        return None
    for action, left in _moves(state, whole).items():
        if (rest := _way(left, whole)) is not None:
            return action, *rest
    return None


def _gives_target(pair: State) -> bool:
    first, second = pair
    return TARGET in (first + second, first - second, first * second) or first == TARGET * second


@functools.lru_cache(1 << 16)
def _moves(state: State, whole: bool) -> dict[str, State]:
    moves = {}
    for i, j in permutations(range(len(state)), 2):
        rest = [number for k, number in enumerate(state) if k not in (i, j)]
        for sign, operation in OPERATIONS.items():
            if sign == "/" and not state[j]:
                continue
            result = operation(state[i], state[j])
            result = result.numerator if result.denominator == 1 else result
            if not whole or (result >= 0 and result.denominator == 1):
                left = tuple(sorted([*rest, result]))
                moves[f"{state[i]} {sign} {state[j]} = {result} (left: {' '.join(map(str, left))})"] = left
    return moves
