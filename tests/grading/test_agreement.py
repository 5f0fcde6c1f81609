"""The grader against public data sets and published verdicts."""

import json
import random
import re

from flowbal.records import Problem
from flowbal.tasks.data import load_problems
from flowbal.tasks.grading.equivalence import math_reward

MISLABELLED_MATH_PROBLEM = 3  # its responses say 4:30 p.m., which is right, and are marked wrong


def accepts(response, gold):
    return math_reward(response, Problem("p", "", gold)) == 1


def boxed(answer):
    return rf"So the result is $\boxed{{{answer}}}$."


def json_lines(path):
    with path.open() as file:
        return [json.loads(line) for line in file]


def surely_differ(first, second):
    """Judged without the grader: two integers that differ, or texts that do not even share their digits."""
    if all(re.fullmatch(r"-?\d+", text) for text in (first, second)):
        return int(first) != int(second)
    return set(re.findall("[1-9]", first)) != set(re.findall("[1-9]", second))


def test_gold_answers_match_themselves_and_no_other(shared_data):
    files = sorted(path for path in (shared_data / "math").glob("*/*") if path.suffix in (".jsonl", ".parquet"))
    assert files
    for path in files:
        golds = [problem.answer for problem in load_problems(path).problems]
        random.Random(0).shuffle(golds)
        for gold, other in zip(golds, golds[1:] + golds[:1], strict=True):
            assert accepts(boxed(gold), gold), path
            assert accepts(boxed(rf"\displaystyle {gold}"), gold), path  # past the shortcut for equal strings
            assert not (surely_differ(gold, other) and accepts(boxed(other), gold)), (path, gold, other)


def test_math_verdicts(shared_data):
    agreed = [
        accepts(response, row["answer"]) == (verdict or row["idx"] == MISLABELLED_MATH_PROBLEM)
        for row in json_lines(shared_data / "verifier/math_cot_100.jsonl")
        for response, verdict in zip(row["response"], row["score"], strict=True)
    ]
    assert sum(agreed) >= 0.99 * len(agreed) > 0


def test_gsm8k_verdicts(shared_data):
    agreed = [
        accepts(attempt["solution"], row["ground_truth"].rpartition("A: ")[2]) == attempt["is_correct"]
        for row in json_lines(shared_data / "verifier/gsm8k_model_solutions.jsonl")
        for attempt in row.values()
        if isinstance(attempt, dict)
    ]
    assert sum(agreed) >= 0.99 * len(agreed) > 0


def test_hardverify(shared_data):
    rows = json.loads((shared_data / "verifier/HardVerify-Math.json").read_text())
    right, wrong = (
        sum(accepts(boxed(row[column]), row["ground_truth"]) for row in rows) for column in ("fn_output", "tn_output")
    )
    assert right >= 0.75 * len(rows) > 0
    assert wrong <= 0.01 * len(rows)
