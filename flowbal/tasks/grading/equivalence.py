"""The `math` reward: is the final answer the gold answer, however it is written?"""

import functools
import itertools
import re

from flowbal.records import Problem
from flowbal.tasks.grading.expressions import constant_ratio, same_value
from flowbal.tasks.grading.extract import final_answer
from flowbal.tasks.grading.notation import DEGREES, GROUPED_DIGITS, PROSE, tidy
from flowbal.tasks.grading.numerals import plain_number
from flowbal.tasks.grading.structure import FLIPPED, RELATION, coordinates, inside, labelled, measured, members, split

MAX_PARSED_CHARACTERS = 1000
MAX_NESTING = 30
SCALES = {"%": "100", DEGREES: r"\frac{180}{\pi}"}  # how many of the unit make 1

# What a variable ranges over, as in "2k, where k is an integer". It counts only if both answers say it.
_REMARK = re.compile(
    rf"(?<=\S)[ ,]*\(?{PROSE}? *(?:\b(?:for (?:all|any|every|some)|where)\b|\\forall|(?<=[ ,(])\w ?\\in ?\\mathbb).*"
)


def math_reward(response: str, problem: Problem) -> float:
    answer = final_answer(response)
    return float(same_answer(problem.answer, answer)) if answer else 0.0


def same_answer(gold: str, answer: str) -> bool:
    gold_number, answer_number = plain_number(gold), plain_number(answer)
    if gold_number is not None and answer_number is not None:
        return gold_number == answer_number
    if gold.split() == answer.split():
        return True
    return _can_parse(gold) and _can_parse(answer) and _same_notation(gold, answer)


def _can_parse(text: str) -> bool:
    depths = itertools.accumulate((character in "([{") - (character in ")]}") for character in text)
    return len(text) <= MAX_PARSED_CHARACTERS and max(depths, default=0) <= MAX_NESTING


@functools.lru_cache(maxsize=4096)  # a group's responses mostly agree
def _same_notation(gold: str, answer: str) -> bool:
    gold, answer = tidy(gold), tidy(answer)
    if len({_squashed(match[0]).strip(",()") for text in (gold, answer) if (match := _REMARK.search(text))}) < 2:
        gold, answer = _REMARK.sub("", gold), _REMARK.sub("", answer)
    return bool(gold and answer) and any(_same(*pair) for pair in itertools.product(_readings(gold), _readings(answer)))


def _readings(text: str) -> list[str]:
    """12,345 is one number or two."""
    return list(dict.fromkeys([GROUPED_DIGITS.sub(lambda number: number[0].replace(",", ""), text), text]))


def _same(gold: str, answer: str) -> bool:
    if _squashed(gold) == _squashed(answer):
        return True
    expected, given = members(gold), members(answer)
    if len(expected) == len(given):
        return _same_in_any_order(expected, given)
    # A point may be written without its brackets.
    if len(expected) == 1 and _is_point(expected[0]) and _is_bare_list(answer):
        return _same_member(expected[0], f"({','.join(given)})")
    if len(given) == 1 and _is_point(given[0]) and _is_bare_list(gold):
        return _same_member(f"({','.join(expected)})", given[0])
    return False


def _is_point(text: str) -> bool:
    return coordinates(split(text, "=")[-1]) is not None


def _is_bare_list(text: str) -> bool:
    return not re.search(r"\\\{|\\pm|\\cup", text)


def _same_in_any_order(expected: list[str], given: list[str]) -> bool:
    unmatched = list(given)
    for gold in expected:
        match = next((answer for answer in unmatched if _same_member(gold, answer)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return True


def _same_in_order(expected: list[str], given: list[str]) -> bool:
    return len(expected) == len(given) and all(map(_same, expected, given))


def _same_member(gold: str, answer: str) -> bool:
    gold, answer = _without_approximation(gold), _without_approximation(answer)
    (gold_label, expected), (answer_label, given) = labelled(gold), labelled(answer)
    if gold_label and answer_label:
        variables = [re.fullmatch(r".+\(([a-z])\)", label) for label in (gold_label, answer_label)]
        if variables[0] and variables[1]:  # f(x) = x is f(z) = z
            given = _renamed(given, variables[1][1], variables[0][1])
            answer_label = _renamed(answer_label, variables[1][1], variables[0][1])
        if _squashed(gold_label).lower() != _squashed(answer_label).lower() and bool(variables[0]) == bool(
            variables[1]
        ):
            return _same_relation(gold, answer)
    if len(split(expected, RELATION)) > 1:
        return _same_relation(gold, answer)
    if len(sides := split(given, "=")) > 1:
        if gold_label and _same_relation(gold, answer):
            return True
        if gold_label or sides[-1] == "0":  # an equation, rather than a result with its working
            return False
        given = sides[-1]
    gold_parts, answer_parts = coordinates(expected), coordinates(given)
    if gold_parts and answer_parts:
        return gold_parts[0] == answer_parts[0] and _same_in_order(gold_parts[1], answer_parts[1])
    return not gold_parts and not answer_parts and _same_quantity(expected, given)


def _without_approximation(text: str) -> str:
    exact, *rest = split(text, "≈")
    if rest and (not exact or re.fullmatch(r"\\?[a-zA-Z]+", exact)) and exact != "\\pi":
        return rest[1]
    return exact


def _renamed(text: str, old: str, new: str) -> str:
    """Swaps two variables, and leaves the letters of commands alone."""
    return re.sub(r"\\[a-zA-Z]+|[a-z]", lambda token: {old: new, new: old}.get(token[0], token[0]), text)


def _same_relation(gold: str, answer: str) -> bool:
    expected, given = split(gold, RELATION), split(answer, RELATION)
    if len(expected) != len(given):
        return False
    mirrored = [side.translate(FLIPPED) for side in reversed(given)]
    if any(expected[1::2] == sides[1::2] and _same_in_order(expected[::2], sides[::2]) for sides in (given, mirrored)):
        return True
    if len(expected) != 3:
        return False
    ratio = constant_ratio(*(f"({left})-({right})" for left, _, right in (expected, given)))
    if ratio is None:
        return False
    return expected[1] == (given[1] if ratio.is_positive else given[1].translate(FLIPPED))


def _same_quantity(gold: str, answer: str) -> bool:
    (expected, gold_unit), (given, answer_unit) = measured(gold), measured(answer)
    if gold_unit and answer_unit:
        return _same_unit(gold_unit, answer_unit) and _same_scalar(expected, given)
    if _same_scalar(expected, given):
        return True
    if gold_unit in SCALES:
        return _same_scalar(expected, rf"({given})\cdot{SCALES[gold_unit]}")
    return answer_unit in SCALES and _same_scalar(rf"({expected})\cdot{SCALES[answer_unit]}", given)


def _same_unit(first: str, second: str) -> bool:
    """Equal, or a word and its abbreviation: the same initial, and its letters in order."""
    spelled = (re.sub(r"^cubic(.+)", r"\1^3", re.sub(r"^sq(?:uare)?(.+)", r"\1^2", unit)) for unit in (first, second))
    (short, _, short_power), (long, _, long_power) = (unit.partition("^") for unit in sorted(spelled, key=len))
    abbreviation = short[:1].isalpha() and len(long) > 2 and short[0] == long[0] and _is_subsequence(short, long)
    return short_power == long_power and (short == long or abbreviation)


def _is_subsequence(short: str, long: str) -> bool:
    letters = iter(long)
    return all(letter in letters for letter in short)


def _same_scalar(gold: str, answer: str) -> bool:
    words = [_squashed(text) for text in (gold, answer)]
    words = [inside(word, r"\(", r"\)") or word for word in words]  # a choice, as in (C)
    if words[0] == words[1]:
        return True
    if any(PROSE in text or re.search(r"(?<![\\a-zA-Z])[a-zA-Z][a-z]{3}", text) for text in (gold, answer)):
        return words[0].lower() == words[1].lower()  # as products of letters, "east" would equal "seat"
    if ":" in gold and ":" in answer:  # as ratios, the times 4:30 and 2:15 would be equal
        terms = [split(text, ":")[::2] for text in (gold, answer)]
        return len(terms[0]) > 1 and _same_in_order(*terms)
    return bool(same_value(*(text.replace(DEGREES, r"\frac{\pi}{180}") for text in (gold, answer))))


def _squashed(text: str) -> str:
    return re.sub(rf"(?<!\d) | (?!\d)|[{PROSE}]", "", text)
