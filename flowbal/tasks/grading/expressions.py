"""Compares single expressions by value: parsed by math-verify's LaTeX parser, then evaluated at fixed points.

math-verify's own comparison is not used. It takes 1e-7 for 2e-7, and passes text to sympy's `eval`.
"""

import functools
import random
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, ParamSpec, TypeVar

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from latex2sympy2_extended.symbols import get_symbol
from sympy.core.function import AppliedUndef

from flowbal.tasks.grading.numerals import plain_number

POINTS = 12
INTEGER_NAMES = frozenset("kmnKMN")
NEGLIGIBLE = sympy.Rational(1, 10**100)
# The significant digits that a decimal needs before it may stand for a value such as 600/7.
ROUNDED_GOLD_DIGITS = 3
ROUNDED_ANSWER_DIGITS = 4
# The parser would silently drop a base, a prime or a transpose, and would multiply two numbers side by side.
_MISREAD = re.compile(r"\d ?_|[%']|\\prime|\^\{?T|(?<![_\d])\d+ \d")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _ExactParser(_Latex2Sympy):
    def parse_number(self, text: str) -> sympy.Rational:
        """The original gives floats, by way of `eval`."""
        return sympy.Rational(*Decimal(text.replace(",", "")).as_integer_ratio())

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> sympy.Expr:
        """The original reads 2(3) as a mixed number, and so as 5."""
        return sympy.Mul(*map(self.convert_postfix, arr[i:]), evaluate=False)


def _none_if_meaningless(function: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
    """The parser and sympy refuse nonsense with exceptions of every type, bare Exception included."""

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        try:
            return function(*args, **kwargs)
        except (MemoryError, ImportError, OSError):
            raise
        except Exception:
            return None

    return guarded


@_none_if_meaningless
def same_value(gold: str, answer: str) -> bool:
    gold_number, answer_number = plain_number(gold), plain_number(answer)
    if gold_number is not None and answer_number is not None:
        return gold_number == answer_number
    return all(
        _equal(expected, given)
        or _rounds_to(given, gold_number, ROUNDED_GOLD_DIGITS)
        or _rounds_to(expected, answer_number, ROUNDED_ANSWER_DIGITS)
        for expected, given in _values(gold, answer)
    )


@_none_if_meaningless
def constant_ratio(gold: str, answer: str) -> sympy.Expr | None:
    """The number, other than 0, by which one expression is a multiple of the other."""
    ratios = [given / expected for expected, given in _values(gold, answer) if expected != 0 or given != 0]
    return ratios[0] if len(ratios) > 1 and ratios[0] != 0 and all(_equal(ratios[0], r) for r in ratios) else None


@functools.lru_cache(maxsize=4096)
@_none_if_meaningless
def _parse(text: str) -> sympy.Expr | None:
    if (number := plain_number(text)) is not None:
        return sympy.Rational(*number.as_integer_ratio())
    if fraction := re.fullmatch(r"(-?)\\frac\{(\d+)\}\{(\d+)\}", text):  # common, and a hundred times faster so
        return sympy.Rational(int(fraction[1] + fraction[2]), int(fraction[3]))
    if _MISREAD.search(text):
        return None
    if not re.search(r"\\int|\\frac\{d[^{}]*\}\{d ?[a-z]\}", text):  # elsewhere, "d n" is no differential
        text = re.sub(r"(\\[a-zA-Z]+|_\{[^{}]*\}|_d|d_)|d", lambda token: token[1] or "{d}", text)
    # These are variables, where the parser expects Euler's constant and an exponent.
    text = text.replace(r"\gamma", r"\text{small gamma}").replace("E_", r"\text{big E}_")
    parsed = _ExactParser(config=ConversionConfig(lowercase_symbols=False)).parse(text)
    if not isinstance(parsed, sympy.Expr) or parsed.has(sympy.Derivative):
        return None
    # In an answer, a(x - y) is a product.
    parsed = parsed.replace(
        lambda part: isinstance(part, AppliedUndef) and len(part.args) == 1,
        lambda call: get_symbol(call.name, is_real=None) * call.args[0],
    )
    return parsed.xreplace({sympy.Symbol("i"): sympy.I, sympy.Symbol("e"): sympy.E})


def _values(*texts: str) -> Iterator[list[sympy.Expr]]:
    expressions: list[Any] = [_parse(text) for text in texts]
    if None in expressions:
        raise ValueError("not an expression")
    symbols = set().union(*(expression.free_symbols for expression in expressions))
    signed = any(expression.has(sympy.Abs, sympy.Max, sympy.Min) for expression in expressions)
    defined = False
    for index in range(POINTS if symbols else 1):
        point = {symbol: _sample(symbol.name, index, signed) for symbol in symbols}
        values = [expression.subs(point).doit() for expression in expressions]
        if not any(value.has(sympy.nan, sympy.zoo) for value in values):
            defined = True
            yield values
    if not defined:
        raise ValueError("defined nowhere")


def _sample(name: str, index: int, signed: bool) -> sympy.Rational:
    """Counts run through 2..13, for the sake of floors and (-1)^n. Other variables are fractions on both sides of 1."""
    if name in INTEGER_NAMES:
        return sympy.Integer(random.Random(name).sample(range(2, 2 + POINTS), POINTS)[index])
    draw = random.Random(f"{name} {index}")
    size = sympy.Rational(draw.randrange(1, 97 * 2 ** (index % 6)), 97)
    return size * draw.choice([-1, 1]) if signed else size


def _equal(first: sympy.Expr, second: sympy.Expr) -> bool:
    if first == second:
        return True
    difference = first - second
    if difference.is_Rational or difference.has(sympy.oo, -sympy.oo, sympy.nan):
        return difference == 0
    scale = min(1, abs(first.evalf()), abs(second.evalf())) or 1
    return bool(abs(difference.evalf(maxn=300)) < NEGLIGIBLE * scale)


def _rounds_to(value: sympy.Expr, decimal: Decimal | None, min_digits: int) -> bool:
    """Only a value with no finite decimal form may be rounded, so two different decimals never match."""
    if decimal is None or decimal == decimal.to_integral_value() or len(decimal.as_tuple().digits) < min_digits:
        return False
    if value.is_Rational and pow(10, value.q.bit_length(), value.q) == 0:
        return False
    last_place = sympy.Integer(10) ** decimal.as_tuple().exponent * (-1 if decimal < 0 else 1)
    excess = ((value - sympy.Rational(*decimal.as_integer_ratio())) / last_place).evalf()
    return bool(excess.is_real and -0.5 < excess < 1)  # rounded, or cut off
