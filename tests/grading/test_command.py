import asyncio
import json
from pathlib import Path

import pytest

import flowbal
from flowbal.cli import main
from tests.grading.test_pool import OBEDIENT

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_reward.py"


@pytest.fixture
def write(tmp_path):
    def write(*rows):
        path = tmp_path / "responses.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    return write


def test_every_row_gets_a_line_in_order(write, capfd):
    file = write(
        {"response": r"\boxed{0.5}", "answer": r"\frac12"},
        {"response": "Answer: 3"},
        {"response": None, "answer": 3},
        {"response": ["Answer: 3", "Answer: 4"], "answer": 3},
        {"response": "", "answer": 3},
        {"response": [{"role": "assistant", "content": "A: 0"}], "answer": 0},
        {"response": "#### 1200", "answer": "Add them.\n#### 1,200"},
    )
    assert main(["grade", file, "--json", "--workers=1"]) == 0
    output, report = capfd.readouterr()
    assert [json.loads(line)["correct"] for line in output.splitlines()] == [True, None, None, None, False, True, True]
    assert "row 2: no answer" in report
    assert "3 of 4 correct" in report


def test_a_reward_that_prints_or_runs_away_leaves_the_output_whole(write, capfd):
    file = write({"response": "sleep"}, {"response": "numpy"})
    assert main(["grade", file, "--json", "--reward", OBEDIENT, "--timeout-seconds=0.2", "--workers=1"]) == 0
    assert [json.loads(line) for line in capfd.readouterr().out.splitlines()] == [
        {"row": 1, "correct": False, "reward": 0, "note": "met the time limit"},
        {"row": 2, "correct": False, "reward": 0.25, "note": None},
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--response-column to one of: said, truth"),
        (["--response-column=said"], "--answer-column"),
        (["--timeout-seconds=0"], "timeout_seconds"),
        (["--reward=mth"], "did you mean math"),
    ],
)
def test_bad_input_exits_2(write, capfd, options, message):
    assert main(["grade", write({"said": "7", "truth": "7"}), *options]) == 2
    assert message in capfd.readouterr().err


def test_python_api_inside_a_running_loop(write):
    file = write({"said": "It is 7", "truth": {"value": 7}})

    async def notebook_cell():
        return flowbal.grade(file, "last_number", response_column="said", answer_column="truth.value", workers=1)

    assert [verdict.correct for verdict in asyncio.run(notebook_cell())] == [True]


def test_the_example_reward(write):
    file = write(
        {"response": "Answer: 7", "answer": 7},
        {"response": "Well, well.\nAnswer: 7", "answer": 7, "budget_words": 2},
        {"response": "Answer: 8", "answer": 7},
    )
    assert [verdict.reward for verdict in flowbal.grade(file, f"{EXAMPLE}:concise", workers=1)] == [1, 0.75, 0]
