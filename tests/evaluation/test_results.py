from itertools import combinations, product
from statistics import fmean

import pytest

from flowbal.errors import InputError
from flowbal.evaluation.results import Attempt, Result, append_result, format_summaries, read_results, summarize


def result(problem_id, verdicts, seed=0, text="x"):
    attempts = [Attempt(text, bool(right), 10 + 10 * right, bool(right)) for right in verdicts]
    return Result(problem_id, "1 + 1?", "2", seed, attempts)


def test_results_come_back_as_written(tmp_path):
    path = tmp_path / "new" / "set.jsonl"
    assert read_results(path) == []
    written = [result("a", [1, 0], text="é\n\u2028\x00\ud83d"), result("a", [0, 0], seed=1)]
    for one in written:
        append_result(path, one)
    assert read_results(path) == written


def test_a_file_cut_at_any_byte_can_be_continued(tmp_path):
    path, written = tmp_path / "set.jsonl", [result("a", [1]), result("b", [0])]
    for one in written:
        append_result(path, one)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        kept = read_results(path)
        assert kept == written[: whole[: size + 1].count(b"\n")]
        append_result(path, result("c", [1]))
        assert read_results(path) == [*kept, result("c", [1])]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{oops", "line 1: not a JSON object"),
        ('{"format": 2}', "of format 1"),
        ('{"format": 1}', "problem_id: Field required"),
        ('{"format": 1, "problem_id": "", "problem": "", "answer": "", "seed": 0, "attempts": []}', "no attempts"),
    ],
)
def test_a_damaged_line_is_named(tmp_path, line, cause):
    (tmp_path / "set.jsonl").write_text(line + "\n")
    with pytest.raises(InputError, match=cause):
        read_results(tmp_path / "set.jsonl")


def test_pass_at_k_is_the_share_of_subsets_with_a_success():
    for verdicts, k in product(product([0, 1], repeat=5), range(1, 6)):
        assert result("a", verdicts).pass_at(k) == pytest.approx(fmean(map(any, combinations(verdicts, k))))


def test_summary_spreads_over_seeds():
    summary = summarize(
        [result("a", [1, 0, 0]), result("b", [0, 0, 0]), result("a", [1, 1, 1], 1), result("b", [1, 1, 0], 1)]
    )
    assert (summary.problems, summary.seeds, list(summary.pass_at)) == (2, 2, [1, 2, 3])
    assert (summary.accuracy.mean, summary.accuracy.sd) == pytest.approx((0.5, (2 / 3) / 2**0.5))
    assert (summary.pass_at[3].mean, summary.mean_tokens, summary.truncated_share) == (0.75, 15, 0.5)
    text = format_summaries({"a\x1b[2J": summary, "one": summarize([result("a", [1])])})
    assert "50.00 ± 47.14" in text and "100.00  " in text and "\x1b" not in text
