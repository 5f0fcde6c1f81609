"""Finds the final answer in a response. Everything here takes time linear in the text."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped brace is not a brace
_FILLER = r"(?:[\s$]|\\[ ,;()\[\]]|\\q?quad|\\text\{|\}){0,12}"
_BETWEEN_BOXES = re.compile(rf"{_FILLER}(?:,|(?:, )?(?:and|or)){_FILLER}(?:\w ?= ?)?")
_ANSWER_MARK = re.compile(
    r"(?:^[ \t#*>-]{0,9}answer|final answer)\*{0,2} ?[:\N{FULLWIDTH COLON}]|final answer is\b:?"
    r"|^[ #*]{1,9}final answer\**$|^#### ?(?=[-$]{0,2}[\d.,/]+\s*$)",
    re.IGNORECASE | re.MULTILINE,
)
# Elsewhere these are a heading, a choice or a thought in passing.
_LAST_LINE_MARK = re.compile(r"(?m:^A:)|####|(?i:answer(?: is\b:?|:))|答案[是为:\N{FULLWIDTH COLON}]+")
_STATEMENT = re.compile(r"[\s*]*(\$\$.*?\$\$|\\\[.*?\\\]|[^\n]*)", re.DOTALL)
_NEXT_SENTENCE = re.compile(r"(?<=[.!]) (?=[A-Z][a-z ])")


def final_answer(response: str) -> str | None:
    """The last box or answer line outside the thinking block."""
    text = after_thinking(response).rstrip()
    boxes = [box.span() for box in _BOX.finditer(text)]
    marks = [mark.end() for mark in _ANSWER_MARK.finditer(text, boxes[-1][0] if boxes else 0)]
    if not boxes:
        marks += [mark.end() for mark in _LAST_LINE_MARK.finditer(text, text.rfind("\n") + 1)]
        return _statement(text[max(marks) :]) if marks else None
    if marks:
        statement = _statement(text[marks[-1] :])
        if re.search(r"\d", statement):  # a correction, rather than "the final answer is boxed above"
            return statement
    return _boxed_list(text, boxes)


def after_thinking(response: str) -> str:
    """What follows the thinking block, which the prompt may have opened. Nothing, if the block never closes."""
    visible = response.rpartition("</think>")[2]
    return "" if "<think>" in visible else visible


def last_boxed(text: str) -> str | None:
    """What the last `\\boxed{...}` holds; None if there is none, or if it never closes."""
    starts = [box.end() for box in _BOX.finditer(text)]
    content = _until_closed(text[starts[-1] :]) if starts else None
    return content and content.strip()


def _until_closed(text: str) -> str | None:
    depth = 1
    for brace in _BRACE.finditer(text):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return text[: brace.start()]
    return None


def _boxed_list(text: str, boxes: list[tuple[int, int]]) -> str | None:
    """Boxes joined by a comma, "and" or "or" are one answer: so two roots count, and two guesses do not."""
    answers: list[str] = []
    end = len(text)
    for start, content_start in reversed(boxes):
        content = _until_closed(text[content_start:end])
        if content is None or (answers and not _BETWEEN_BOXES.fullmatch(text, content_start + len(content) + 1, end)):
            break
        answers.append(content.strip())
        end = start
    return ", ".join(dict.fromkeys(reversed(answers))) or None


def _statement(text: str) -> str:
    statement = _STATEMENT.match(text)
    assert statement is not None
    return _NEXT_SENTENCE.split(statement[1], maxsplit=1)[0].strip("*`! \r")
