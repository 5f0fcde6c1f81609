"""One row as a problem: the bare question, the gold answer and the worked solution."""

import re
from typing import Any

from flowbal.records import Problem
from flowbal.tasks.cells import Row, cell_text, plain, unpacked
from flowbal.tasks.columns import Column, cell_at
from flowbal.tasks.grading.extract import last_boxed

# Only these stock sentences go; a problem's own words about the form of its answer stay.
_BOXING = (
    r"\b(?:(?:please |let's )?(?:reason|think) step[ -]by[ -]step(?:,? and|\.) |(?<![\w,] ))(?:please )?"
    r"(?:put|output|give|write|present|return) (?:your|the) (?:final )?answer (?:with)?in(?:side)? "
    r"\$?\\boxed\{\{?\}?\}\$?\.?"
)
OPENING_INSTRUCTION = re.compile(
    r"Solve the following math problem step by step\. The last line of your response should be of the form "
    rf"Answer: .{{0,80}}? is the answer to the problem\.|{_BOXING}",
    re.IGNORECASE,
)
CLOSING_INSTRUCTION = re.compile(
    r'(?:Remember to put your answer on its own line after "Answer:"\.'
    r"|让我们一步一步地思考。请以“Answer: .*"  # a second instruction inside the wrapper of some of DAPO's rows
    rf"|{_BOXING})\Z",
    re.IGNORECASE,
)
CLOSING_CHARACTERS = 160
THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


class UnusableRow(Exception):
    """Its message is the reason under which the row is counted."""


def read_problem(row: Row, columns: dict[str, Column], instruction: str, need_answer: bool) -> Problem:
    """The id is the row's own, which may be empty or shared with other rows."""
    used = {column[0] for column in columns.values() if len(column) == 1}
    extra = plain({name: cell for name, cell in row.items() if name not in used})
    question, earlier_turns, reply = _conversation(unpacked(cell_at(row, columns["problem"])))
    if not (question := bare_question(question)):
        raise UnusableRow("no problem")
    if question.rstrip(":").casefold() in ("total", "totals", "grand total"):
        raise UnusableRow("a spreadsheet's total")
    solutions = unpacked(cell_at(row, columns.get("solution")))
    solution = _text(solutions[0] if isinstance(solutions, list) and solutions else solutions) or reply
    answer, solution = _answer_and_solution(_text(unpacked(cell_at(row, columns.get("answer")))), solution)
    if not answer and "answer" not in columns and len(solution.split()) == 1:
        answer, solution = solution, ""  # some data sets call their bare answers solutions
    if need_answer and not answer:
        raise UnusableRow("no answer")
    name = _text(cell_at(row, columns.get("id")))
    return Problem(name, question, answer, solution or None, instruction, earlier_turns, extra)


def bare_question(text: str) -> str:
    """Without a data set's own instruction on how to answer, which would repeat or contradict ours."""
    if opening := OPENING_INSTRUCTION.match(text):
        text = text[opening.end() :]
    while closing := CLOSING_INSTRUCTION.search(text, max(0, len(text) - CLOSING_CHARACTERS)):
        text = text[: closing.start()].rstrip()
    return text.strip(" \t\r\n")


def _text(cell: Any) -> str:
    # A form feed at the start is the `\f` of a mangled `\frac`, so not all white space is stripped.
    text = cell_text(cell).replace("\r\n", "\n").rstrip().lstrip(" \t\r\n\xa0")
    try:
        text.encode()
    except UnicodeEncodeError:  # half a surrogate pair, which no tokenizer accepts
        raise UnusableRow("broken Unicode") from None
    return text


def _conversation(cell: Any) -> tuple[str, tuple[dict[str, str], ...], str]:
    """The last user turn, the turns before it, and the assistant's reply to it."""
    if not isinstance(cell, list):
        return _text(cell), (), ""
    turns = [_turn(message) for message in cell]
    last = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if last is None:
        raise UnusableRow("no problem")
    reply = turns[-1]["content"] if turns[-1]["role"] == "assistant" else ""
    return turns[last]["content"], tuple(turns[:last]), reply


def _turn(message: Any) -> dict[str, str]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise UnusableRow("a chat message without a role")
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise UnusableRow("a chat message that is not text")
        content = "\n".join(cell_text(part.get("text")) for part in content)
    return {"role": _text(message["role"]).lower(), "content": _text(content)}


def _answer_and_solution(answer: str, solution: str) -> tuple[str, str]:
    """Either cell may hold a bare answer, or working that ends in one."""
    stated, answer_working = _split_working(answer)
    concluded, working = _split_working("" if solution == answer else solution)
    gold = (answer if stated is None else stated) or concluded or ""
    if dollars := re.fullmatch(r"(\$\$?)([^$]+)\1", gold):
        gold = dollars[2].strip()
    return gold, working or (answer_working if stated else "")


def _split_working(text: str) -> tuple[str | None, str]:
    """The answer marked in a text, and the working that leads to it."""
    working, marker, final = text.rpartition("####")
    final = final.strip()
    # A Markdown heading has the same marker, but text follows it.
    if marker and "\n" not in final and "\\boxed" not in final:
        return final.replace(",", "") if THOUSANDS.fullmatch(final) else final, working.strip()
    pieces = re.split(r"(?=\\boxed\{)", text.strip("$. "))[1:] if text.lstrip("$ ").startswith("\\boxed{") else []
    boxes = [last_boxed(piece) or "" for piece in pieces]
    if boxes and all(piece.rstrip("$, ") == f"\\boxed{{{box}}}" for piece, box in zip(pieces, boxes, strict=True)):
        return ", ".join(boxes), ""  # nothing but boxes: the parts of an answer, with no working
    return last_boxed(text), text
