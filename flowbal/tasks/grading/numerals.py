"""Plain numbers, read exactly and without sympy, and the `last_number` reward."""

import re
from decimal import Decimal

from flowbal.records import Problem
from flowbal.tasks.grading.extract import after_thinking

# A minus that follows an operand, as in 7-3, is not a sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_PLAIN = re.compile(r"\s*([-+]?\d+(?:\.\d+)?)(?:(?:[eE]([-+]?\d{1,4}))| ?\\(?:times|cdot) ?10\^\{([-+]?\d{1,4})\})?\s*")


def plain_number(text: str) -> Decimal | None:
    """The value of a text that is one decimal, perhaps with a power of ten."""
    match = _PLAIN.fullmatch(text)
    return Decimal(f"{match[1]}e{match[2] or match[3] or 0}") if match else None


def last_number_reward(response: str, problem: Problem) -> float:
    gold = _numbers(problem.answer)
    if len(gold) != 1:
        raise ValueError(f"last_number needs one number as the gold answer, not {problem.answer!r:.80}")
    return float(_numbers(after_thinking(response))[-1:] == gold)


def _numbers(text: str) -> list[Decimal]:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace(",\\!", ","))
    return [Decimal(number.replace(",", "").replace("$", "")) for number in numbers]
