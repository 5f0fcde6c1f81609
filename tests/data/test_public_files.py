import json
import re

import pyarrow.parquet as pq
import pytest

from flowbal.tasks.data import load_problems, without_overlap


def raw_rows(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def gsm8k(row):
    return row["answer"].split("#### ")[1].replace(",", "")


FILES = {
    "aime24/test.jsonl": (30, lambda row: row["answer"]),
    "aime25/aime25.jsonl": (30, lambda row: str(row["answer"])),
    "aime25/aime25.parquet": (30, lambda row: row["reward_model"]["ground_truth"]),
    "gsm8k/test.jsonl": (1319, gsm8k),
    "gsm8k/train_first2000.jsonl": (2000, gsm8k),
    "hmmt_feb_2025/test.parquet": (30, lambda row: row["answer"]),
    "math500/test.jsonl": (500, lambda row: row["answer"]),
    "olympiadbench/olympiad.parquet": (675, lambda row: row["reward_model"]["ground_truth"][0]),
    "olympiadbench/test.jsonl": (675, lambda row: row["final_answer"][0]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_row_gives_its_answer(shared_data, name):
    count, gold = FILES[name]
    path = shared_data / "math" / name
    problems = load_problems(path).problems
    assert len({problem.id for problem in problems}) == count
    for problem, row in zip(problems, raw_rows(path), strict=True):
        assert problem.answer.strip("$ ") == gold(row).strip("$ ")
        assert "\\boxed{}" not in problem.problem
        if gold is gsm8k:
            assert problem.solution == row["answer"].split("####")[0].strip()


def test_minerva_answers_come_from_the_box(shared_data):
    path = shared_data / "math/minerva_math/test.jsonl"
    problems = load_problems(path).problems
    assert len(problems) == 272
    for problem, row in zip(problems, raw_rows(path), strict=True):
        assert re.search(rf"\\boxed\{{[\s$]*{re.escape(problem.answer)}[\s$]*\}}", row["solution"])
        assert problem.answer.count("{") == problem.answer.count("}")


def test_dapo_loses_its_wrapper_repeats_and_conflicts(shared_data):
    path = shared_data / "math/dapo/dapo-math-17k.parquet"
    rows = {row["extra_info"]["index"]: row for row in raw_rows(path)}
    answers = {}
    for row in rows.values():
        inside = row["prompt"][0]["content"].split("\n\n", 1)[1].rsplit("\n\nRemember", 1)[0]
        question = inside.split("让我们一步一步地思考。")[0].strip()
        answers.setdefault(question, set()).add(row["reward_model"]["ground_truth"])
    loaded = load_problems(path)
    assert loaded.rows == 17_917
    assert {p.problem.strip(): {p.answer} for p in loaded.problems} == {q: a for q, a in answers.items() if len(a) == 1}
    assert all(rows[problem.id]["reward_model"]["ground_truth"] == problem.answer for problem in loaded.problems)


def test_two_layouts_of_one_benchmark_overlap(shared_data):
    folder = shared_data / "math/olympiadbench"
    held_out = load_problems(folder / "olympiad.parquet")
    held_out.problems.pop()
    assert without_overlap(load_problems(folder / "test.jsonl"), [held_out]).overlap == {"olympiad": 674}
