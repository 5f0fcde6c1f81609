"""Takes a tidied answer apart: lists, brackets, labels, inequalities and units."""

import re

from flowbal.tasks.grading.notation import DEGREES, PROSE

RELATION = "[=<>≤≥≠]"
FLIPPED = str.maketrans("<>≤≥", "><≥≤")

_NAME = r"(?:[a-zA-Z]|\\(?!infty|pi\b)[a-zA-Z]+)(?:_(?:\w|\{[^{}]*\}))?"
_LABEL = re.compile(rf"(?:{_NAME} ?)+(?:\([\w ,]+\))?|\((?:{_NAME}, ?)+{_NAME}\)|{PROSE}[a-zA-Z ]+")
_EXPONENT = r"\^\{-?\d\}"
_UNIT_WORD = r"(?:(?!abc)(?=[a-z]*[aeiou])[a-z]{3,}|[ckm]m|[km]g|ml|ft|in|mph|lbs?)\b"  # and not a product, as in 4 xyz
_UNITS = [
    re.compile(r"(\d[\dA-F.]*)(_\{?\d+\}?)"),  # a base
    re.compile(rf"([^%{DEGREES}]+?) ?(%|{DEGREES})[ {PROSE}a-zA-Z]*"),
    re.compile(rf"(.*?[^ {PROSE}]) ?({PROSE}(?:[^\W\d]|[ ./{PROSE}]|\\cdot|{_EXPONENT})+)"),
    re.compile(rf"([^a-zA-Z]+|\\frac[^a-zA-Z]+) ({_UNIT_WORD}(?:[a-zA-Z /]|{_EXPONENT})*)"),
]
_LEAD_IN = re.compile(rf"{PROSE}? ?((?:[a-zA-Z][a-z']+ +){{2,}}|[A-Z][a-z ]{{2,}}[: ] *)(-?[\d\\].*)")
# Words that change the number beside them.
_NOT_A_UNIT = re.compile(
    r"\b(?:hundred|thousand|[mb]illion|trillion|dozen|half|halves|third|fourth|quarter|fifth|tenth|factorial|root"
    r"|negative|minus|plus|twice|not|no|never|except|than|least|most|over|under|above|below|wrong|incorrect)(?:th)?s?\b"
    rf"|^[ {PROSE}]*(?:squared|cubed|more|less)\W*$",
    re.IGNORECASE,
)


def split(text: str, separator: str) -> list[str]:
    """Like `re.split` with the separators kept, but only outside brackets."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(rf"({separator})|([(\[{{]|\\langle|\\begin)|([)\]}}]|\\rangle|\\end)", text):
        depth += bool(token[2]) - bool(token[3])
        if token[1] and depth == 0:
            parts += [text[start : token.start()].strip(), token[1]]
            start = token.end()
    return [*parts, text[start:].strip()]


def inside(text: str, opening: str, closing: str) -> str | None:
    """What one pair of brackets holds, if that pair spans the text."""
    match = re.fullmatch(rf"(?:{opening})(.*)(?:{closing})", text)
    if not match:
        return None
    depth = 0
    for character in match[1]:
        depth += (character in "([{") - (character in ")]}")
        if depth < 0:
            return None
    return match[1].strip()


def members(text: str) -> list[str]:
    """The parts of a list, a set or a union, in their written order. A ± makes two."""
    parts = split(text, r",|\\cup(?![a-z])")[::2]
    if len(parts) > 1:
        return [member for part in parts for member in members(part)]
    value = labelled(text)[1]
    if (content := inside(value, r"\\\{", r"\\\}")) is not None:
        variable, *condition = split(content, "[|:]")
        builder = condition and re.search(RELATION, condition[-1]) and "\\in" not in variable.replace("\\in (-", "")
        return members(condition[-1] if builder else content)
    if (content := inside(text, r"\{", r"\}")) is not None:
        return members(content)
    if re.search(r"\\(?:pm|mp)(?![a-z])", text):
        signs = [("+", "-"), ("-", "+")]
        return [re.sub(r"\\pm(?![a-z])", up, re.sub(r"\\mp(?![a-z])", down, text)) for up, down in signs]
    match split(text, RELATION):
        case [name, "≠", point] if re.fullmatch(_NAME, name):
            return [f"{name}<{point}", f"{name}>{point}"]
    return [text]


def labelled(text: str) -> tuple[str | None, str]:
    """`x = 1 + 2 = 3` gives x and 3; `x \\in S` gives x and S; `1 < x ≤ 2` gives x and (1,2]."""
    sides = split(text, r"=|\\in(?![a-z])")
    if len(sides) > 1 and _LABEL.fullmatch(sides[0]):
        return sides[0], sides[-1]
    sides = split(text, RELATION)
    if sides[1:2] in ([">"], ["≥"]):
        sides = [side.translate(FLIPPED) for side in reversed(sides)]
    names = [index for index in range(0, len(sides), 2) if re.fullmatch(_NAME, sides[index])]
    if len(sides) == 3 and len(names) == 1:
        sides = ["-\\infty", "<", *sides] if names == [0] else [*sides, "<", "\\infty"]
    match sides:
        case [low, "<" | "≤" as left, name, "<" | "≤" as right, high] if re.fullmatch(_NAME, name):
            return name, f"{'(' if left == '<' else '['}{low},{high}{')' if right == '<' else ']'}"
    return None, text


def coordinates(text: str) -> tuple[str, list[str]] | None:
    """The shape and the entries of a tuple, an interval, a vector or a matrix."""
    if (content := inside(text, r"\\begin\{matrix\}", r"\\end\{matrix\}")) is not None:
        rows = [row.split("&") for row in content.split("\\\\") if row.strip()]
        entries = [entry.strip() for row in rows for entry in row]
        return "()" if len(entries) == len(rows) else str([len(row) for row in rows]), entries
    content = inside(text, r"[(\[]|\\langle", r"[)\]]|\\rangle")
    if content is None or len(entries := split(content, ",")[::2]) < 2:
        return None
    return "()" if text[0] == "\\" or len(entries) > 2 else text[0] + text[-1], entries


def measured(text: str) -> tuple[str, str]:
    """A quantity and its unit, less any words that lead up to it."""
    if (lead := _LEAD_IN.fullmatch(text)) and not _NOT_A_UNIT.search(lead[1]):
        text = lead[2]
    for pattern in _UNITS:
        if (match := pattern.fullmatch(text)) and not _NOT_A_UNIT.search(text[match.start(2) :]):
            return match[1].strip(), re.sub(rf"[ .{{}}{PROSE}]", "", match[2]).lower()
    return text, ""
