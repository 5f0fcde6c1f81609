"""The built-in task `sums`, which a tiny model learns in minutes."""

import hashlib
from itertools import combinations_with_replacement

OPERANDS = range(1, 21)
HELD_OUT_PAIRS = 50  # each in both orders


def sum_rows(held_out: bool) -> list[dict[str, str]]:
    """A pair of operands belongs to one side in both of its orders, so that `b + a` never gives away `a + b`."""
    pairs = list(combinations_with_replacement(OPERANDS, 2))
    # A hash shuffles the same way in every version of Python.
    pairs.sort(key=lambda pair: hashlib.sha256(bytes(pair)).digest())
    reserved = [(a, b) for a, b in pairs if a != b][:HELD_OUT_PAIRS]
    return [
        {"id": f"{a}+{b}", "problem": f"What is {a} + {b}?", "answer": str(a + b)}
        for pair in pairs
        if (pair in reserved) == held_out
        for a, b in sorted({pair, pair[::-1]})
    ]
