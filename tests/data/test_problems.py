import json
import re
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowbal.cli import main
from flowbal.errors import InputError
from flowbal.recipe.data import Source
from flowbal.tasks.benchmarks import find_benchmark
from flowbal.tasks.data import DEFAULT_INSTRUCTION, check_source, load_problems, without_overlap
from flowbal.tasks.rows import bare_question


def load(path, **options):
    return load_problems(Source.model_validate({"source": str(path), **options}))


def pairs(*questions_and_answers):
    return [{"problem": question, "answer": answer} for question, answer in questions_and_answers]


@pytest.mark.parametrize(
    ("cells", "answer", "solution"),
    [
        ({"answer": 0}, "0", None),
        ({"Final Answer": "$x$"}, "x", None),
        ({"groundTruth": ["1", 2]}, "1, 2", None),
        ({"answer": "['2']"}, "2", None),
        ({"answer": "[1, 2]"}, "[1, 2]", None),
        ({"answer": "$1$,$100$"}, "$1$,$100$", None),
        ({"answer": "\frac{1}{2}"}, "\frac{1}{2}", None),
        ({"answer": "Add.\n#### 1,200"}, "1200", "Add."),
        ({"answer": "So \\boxed{\\frac{1}{2}}."}, "\\frac{1}{2}", "So \\boxed{\\frac{1}{2}}."),
        ({"answer": "$\\boxed{1}$, $\\boxed{2}$"}, "1, 2", None),
        ({"answer": "Add them.", "final_answer": "3"}, "3", None),
        ({"answer": "3", "solution": "Add."}, "3", "Add."),
        ({"answer": "3", "solution": "3"}, "3", None),
        ({"answer": None, "solution": "#### Step 1\nSo \\boxed{3}"}, "3", "#### Step 1\nSo \\boxed{3}"),
        ({"solution": ["So \\boxed{3}", "Or \\boxed{4}"]}, "3", "So \\boxed{3}"),
        ({"solution": "\\boxed{3}"}, "3", None),
        ({"solution": 3}, "3", None),
        ({"reward_model": "{'ground_truth': '025', 'style': 'rule'}"}, "025", None),
    ],
)
def test_answers_and_solutions(write, cells, answer, solution):
    [problem] = load(write([{"QUESTION ": " q ", **cells}])).problems
    assert (problem.problem, problem.answer, problem.solution) == ("q", answer, solution)


@pytest.mark.parametrize(
    ("text", "bare"),
    [
        ("Find x.\nPlease reason step by step, and put your final answer within \\boxed{}.", "Find x."),
        ("Find x Let's think step by step and output the final answer within \\boxed{}.", "Find x"),
        ("Put your answer in \\boxed{}.\n\nFind x.", "Find x."),
        ("Find x. Give your answer in degrees.", None),
        ("Fill the gap in 1 + \\boxed{} = 3.", None),
        ("Find x and put your answer in \\boxed{}.", None),
    ],
)
def test_only_stock_instructions_are_removed(text, bare):
    assert bare_question(text) == (bare or text)


def test_a_chat_gives_its_last_question_and_keeps_the_turns_before(write):
    earlier = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
    question = {"role": "user", "content": [{"type": "text", "text": "q"}]}
    rows = [
        {"messages": [*earlier, question, {"role": "assistant", "content": "So \\boxed{3}"}]},
        {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
        {"messages": earlier[:1]},
    ]
    loaded = load(write([{**row, "answer": "3"} for row in rows]), instruction="Be brief.")
    [problem] = loaded.problems
    assert (problem.problem, problem.solution, problem.instruction) == ("q", "So \\boxed{3}", "Be brief.")
    assert list(problem.messages) == earlier
    assert loaded.unusable == {"a chat message that is not text": 1, "no problem": 1}


def test_named_columns_win_and_the_rest_is_plain_json(write):
    path = write('Title\n"Aufgabe";meta;answer\nq;"{""gold"": 4}";5\n', "set.csv")
    [problem] = load(path, columns={"problem": "aufgabe", "answer": "meta.gold"}).problems
    assert (problem.problem, problem.answer, problem.extra["answer"]) == ("q", "4", "5")
    [problem] = load(write('{"problem": "q", "answer": 1.50, "weight": 0.50, "gap": NaN}')).problems
    assert (problem.answer, problem.instruction) == ("1.50", DEFAULT_INSTRUCTION)
    assert repr(problem.extra) == "{'weight': 0.5, 'gap': None}"


def test_every_row_is_accounted_for(write):
    rows = pairs(("a", "025"), ("a\n", 25), ("b", 1), ("b", 1), ("b", 2), ("", 1), ("c", None), ("\ud800", 1))
    loaded = load(write(rows + pairs(("d", 4), ("e", 5))), max_problems=2)
    assert [(problem.problem, problem.answer) for problem in loaded.problems] == [("a", "025"), ("d", "4")]
    assert loaded.summary() == (
        "set: 2 problems from 10 rows, 1 repeats merged, 1 unusable (no problem), 1 unusable (no answer), "
        "1 unusable (broken Unicode), 3 unusable (conflicting answers), 1 beyond max_problems; "
        "columns: problem=problem, answer=answer"
    )


@given(st.lists(st.tuples(st.sampled_from(["a", "b", " a", "c", ""]), st.integers(0, 1), st.integers(0, 3))))
def test_merging_keeps_each_undisputed_question_once(tmp_path_factory, cells):
    cells = [("z", 0, 0), *cells]
    path = tmp_path_factory.getbasetemp() / "merged.json"
    path.write_text(json.dumps([dict(zip(("problem", "answer", "id"), row, strict=True)) for row in cells]))
    answers = {}
    for question, answer, _ in cells:
        answers.setdefault(question.strip(), set()).add(answer)
    loaded = load(path)
    assert [problem.problem for problem in loaded.problems] == [q for q in answers if q and len(answers[q]) == 1]
    assert len({problem.id for problem in loaded.problems}) == len(loaded.problems)
    assert loaded.rows == len(cells)
    assert sum(loaded.unusable.values()) == sum(not q or len(answers[q.strip()]) > 1 for q, _, _ in cells)


def test_ids_do_not_depend_on_the_order_of_rows(write):
    rows = pairs(("a", 1), ("b", 2))
    assert load(write(rows)).problems == load(write(rows[::-1])).problems[::-1]


def test_a_row_of_totals_is_not_a_problem(write):
    assert load(write("problem,answer\nq,1\nTotal,1\n", "set.csv")).unusable == {"a spreadsheet's total": 1}


def test_an_edited_file_is_read_afresh(write):
    assert [load(write(pairs(("q", answer)))).problems[0].answer for answer in "12"] == ["1", "2"]


def test_an_own_reward_needs_no_answer(write):
    path = write([{"prompt": "Write.", "words": words} for words in (5, 5, 9)])
    problems = load_problems(path, need_answer=False).problems
    assert [(problem.answer, problem.extra) for problem in problems] == [("", {"words": 5}), ("", {"words": 9})]
    with pytest.raises(InputError, match=r"no column of answers.*columns\.answer.*: prompt, words"):
        load(path)


def test_overlap_is_dropped_whatever_its_spacing_and_delimiters(write):
    train = load(write(pairs(("Is $17_{b}$ odd?", 1), ("Is 18 odd?", 0))))
    held_out = load(write(pairs(("is \\(17_b\\)  odd?", 1)), "held.jsonl"))
    rest = without_overlap(train, [held_out])
    assert ([problem.answer for problem in rest.problems], rest.overlap) == (["0"], {"held": 1})
    with pytest.raises(InputError, match="none is left to train on"):
        without_overlap(train, [train])


def test_sums_hold_out_both_orders():
    train, held_out = load_problems("sums").problems, load_problems("Sums", "eval").problems
    operands = {problem.id: [int(n) for n in re.findall(r"\d+", problem.problem)] for problem in train + held_out}
    assert (len(train), len(held_out)) == (300, 100)
    assert sorted(operands.values()) == [[a, b] for a in range(1, 21) for b in range(1, 21)]
    assert all((p.answer, p.instruction) == (str(sum(operands[p.id])), "") for p in train + held_out)
    assert {frozenset(operands[p.id]) for p in train}.isdisjoint(frozenset(operands[p.id]) for p in held_out)


def test_names_are_safe_and_can_borrow_a_benchmark(write):
    path = write(pairs(("q", 1)), "my set/test.jsonl")
    assert [load(path, name=name).name for name in (None, "../a/b", "AIME24")] == ["my_set-test", "a_b", "aime24"]
    assert (find_benchmark("AIME24").samples, find_benchmark("gsm8k").samples, find_benchmark("x")) == (16, 1, None)


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([{"text": "q", "meta": {"gold": 1}}], {}, r"columns\.problem.*: text, meta\.gold"),
        (pairs(("q", 1)), {"columns": {"answer": "gold"}}, r"columns\.answer is 'gold'.*: problem, answer"),
        (pairs(("q", "")), {}, r"no usable rows.*1 unusable \(no answer\)"),
        (pairs(("q", 1)), {"subset": "main"}, "no subsets"),
        ('{"problem": "q", "answer": 1, "x": ' + "[" * 100 + "]" * 100 + "}", {}, "nested"),
        ('{"problem": "q", "answer": ' + "[" * 700 + "]" * 700 + "}", {}, "nested"),
    ],
)
def test_bad_data_names_its_cause(write, rows, options, cause):
    with pytest.raises(InputError, match=rf"set\.jsonl: .*{cause}"):
        load(write(rows), **options)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("data/train.parquet", "no such file"),
        ("./data/train", "no such file"),
        ("aime2024", "did you mean aime24"),
        (".", "folder"),
        ("a\0b.csv", "no such file"),
    ],
)
def test_a_missing_file_names_the_recipe_key(source, cause):
    with pytest.raises(InputError, match=rf"^data\.train: .*{cause}"):
        check_source(source, "data.train")


def test_local_files_need_no_network_and_no_heavy_import(write, tmp_path):
    pq.write_table(pa.Table.from_pylist(pairs(("q", 1))), tmp_path / "set.parquet")
    script = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(3))
from flowbal.tasks.data import check_source, load_problems
for name in ("owner/name", "aime24", sys.argv[3]):
    check_source(name, "key")
for name in ("sums", *sys.argv[1:3]):
    load_problems(name)
assert not {"pyarrow", "numpy"} & set(sys.modules)
load_problems(sys.argv[3])
assert not {"datasets", "torch"} & set(sys.modules)
"""
    files = [write(pairs(("q", 1))), write("problem,answer\nq,1\n", "set.csv"), tmp_path / "set.parquet"]
    subprocess.run([sys.executable, "-c", script, *files], check=True)


def test_the_command_prints_json_lines_and_a_summary(write, capsys):
    path = write([{"key": "k", "q": "a", "answer": 1}, {"key": "l", "q": "b", "answer": 2}])
    held_out = write([{"problem": "b"}], "held.jsonl")
    options = ["--columns.problem", "q", "--columns.id=key", "--eval", str(held_out)]
    assert main(["data", str(path), "--json", *options]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out) == {"id": "k", "problem": "a", "answer": "1", "solution": None}
    assert "1 dropped as also in held" in err


@pytest.mark.parametrize(("column", "options"), [("problem", []), ("problem", ["--json"]), ("\x1b[2J", [])])
def test_data_cannot_control_the_terminal(write, capsys, column, options):
    main(["data", str(write([{column: "\x1b[2J\x9b1m\x07\x7f", "answer": "a\rb"}])), *options])
    shown = "".join(capsys.readouterr())
    assert "[2J" in shown and shown.replace("\n", "").isprintable()
