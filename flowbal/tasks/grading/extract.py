"""Finds the final answer in a response. Everything here takes time linear in the text."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped brace is not a brace


def last_boxed(text: str) -> str | None:
    """What the last `\\boxed{...}` holds; None if there is none, or if it never closes."""
    starts = [box.end() for box in _BOX.finditer(text)]
    if not starts:
        return None
    depth = 1
    for brace in _BRACE.finditer(text, starts[-1]):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return text[starts[-1] : brace.start()].strip()
    return None


def after_thinking(response: str) -> str:
    """What follows the thinking block, which the prompt may have opened. Nothing, if the block never closes."""
    visible = response.rpartition("</think>")[2]
    return "" if "<think>" in visible else visible
