import shutil
from pathlib import Path

import pytest

from flowbal.errors import InputError
from flowbal.evaluation.arms import find_baseline, form_arms
from flowbal.evaluation.curves import curve, default_threshold, threshold_row
from flowbal.evaluation.runs import ACCURACY, Run, find_runs, read_run
from flowbal.evaluation.table import tabulate
from tests.evaluation.folders import recipe, write_results, write_run

GRPO = "method.name=grpo"


def arms_in(folder):
    return form_arms([read_run(run) for run in find_runs(folder)])


def table_in(folder):
    arms = arms_in(folder)
    return tabulate(arms, find_baseline(arms, None))


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        (["", "seed=1 learner.workers=4 output_dir=x wandb.project=p versions.torch=new"], {"flowbalance": 2}),
        (["", GRPO, "method.name=rlsd"], {"flowbalance": 1, "grpo": 1, "rlsd": 1}),
        (["", f"{GRPO} learner.lr=0.5"], {"flowbalance learner.lr=1e-06": 1, "grpo learner.lr=0.5": 1}),
        (
            ["method.importance_cap=2", "method.importance_cap=3", GRPO],
            {"flowbalance importance_cap=2": 1, "flowbalance importance_cap=3": 1, "grpo": 1},
        ),
        (["", "learner.workers=2"], {"flowbalance learner.workers=1": 1, "flowbalance learner.workers=2": 1}),
        (["", "seed=1", ""], {"flowbalance": 2, "flowbalance (copy 2)": 1}),
    ],
)
def test_runs_are_grouped_and_labelled_by_what_differs(runs, expected):
    arms = form_arms([Run(Path(str(index)), recipe(*text.split()), {}) for index, text in enumerate(runs)])
    assert {arm.label: len(arm.runs) for arm in arms} == expected


def test_scores_spread_over_training_seeds_and_are_paired_with_grpo(tmp_path):
    for seed, right in enumerate([18, 19, 20]):
        write_run(tmp_path / f"a{2 - seed}", recipe(f"seed={seed}"), [1] * right + [0] * (20 - right))
        write_run(tmp_path / f"b{seed}", recipe(GRPO, f"seed={seed}"), [1] * (right - 16) + [0] * (36 - right))
    table = table_in(tmp_path)
    ours, grpo = table.rows
    assert (table.columns, table.baseline, table.notes, grpo.differences) == (["sums"], "grpo", [], [])
    assert (ours.seeds, ours.steps, ours.scores[0].percent()) == ([0, 1, 2], [4], "95.00 ± 5.00")
    assert (ours.differences[0].difference, ours.differences[0].verdict) == (pytest.approx(0.8), "better")


def test_benchmarks_give_pass_at_n_over_sampling_seeds_and_a_plain_average(tmp_path):
    folder = write_run(tmp_path / "a", recipe(), [[1, 0], [0, 0]]) / "benchmarks" / "step-000004"
    assert table_in(tmp_path).rows[0].scores[0].percent() == "25.00"
    write_results(folder / "aime.jsonl", [[1, 0], [0, 0]])
    write_results(folder / "aime.jsonl", [[1, 0], [1, 1]], seed=1)
    write_results(folder / "math.jsonl", [1, 0, 0, 0])
    table = table_in(tmp_path)
    assert table.columns == ["aime@2", "math", "Avg"]
    assert [score.percent() for score in table.rows[0].scores] == ["75.00 ± 35.36", "25.00", "50.00"]

    other = write_run(tmp_path / "b", recipe(GRPO))
    assert table_in(tmp_path).columns == ["sums"] and "Benchmarks are not shown" in table_in(tmp_path).notes[-1]

    write_results(other / "benchmarks" / "step-000004" / "aime.jsonl", [[1, 0, 0, 0]] * 2)
    table = table_in(tmp_path)
    assert [score and score.mean for score in table.rows[1].scores] == [0.5, None, None]  # pass@2 of 4
    assert [bool(interval) for interval in table.rows[0].differences] == [True, False, False]
    assert f"math was not evaluated for {other}." in table.notes


def test_unfinished_runs_are_named_and_never_averaged_with_finished_ones(tmp_path):
    write_run(tmp_path / "a", recipe())
    write_run(tmp_path / "b", recipe("seed=1"), [0, 0, 0, 0], steps=2)
    killed = write_run(tmp_path / "c", recipe(GRPO), steps=3)
    write_results(killed / "eval" / "step-000004" / "sums.jsonl", [1])
    with (killed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "eval/acc')
    table = table_in(tmp_path)
    assert [(row.steps, row.scores[0].percent()) for row in table.rows] == [([4], "50.00"), ([2], "50.00")]
    assert table.notes == [
        f"{tmp_path / 'b'} is unfinished (step 2 of 4), and is left out.",
        f"{killed} is unfinished (step 3 of 4).",
        "The runs were evaluated at different steps: 2, 4.",
    ]


@pytest.mark.parametrize(("first", "difference"), [(2, -1), (4, None)])
def test_differences_use_only_shared_problems_even_when_ids_agree(tmp_path, first, difference):
    write_run(tmp_path / "a", recipe())
    write_run(tmp_path / "b", recipe(GRPO), first=first)
    table = table_in(tmp_path)
    [interval] = table.rows[0].differences
    assert (interval and interval.difference) == difference
    assert "different problems" in table.notes[0]


def test_a_run_without_evaluation_has_an_empty_row(tmp_path):
    write_run(tmp_path / "a", recipe())
    shutil.rmtree(write_run(tmp_path / "b", recipe(GRPO)) / "eval")
    table = table_in(tmp_path)
    assert (table.rows[1].scores, table.rows[0].differences) == ([None], [None])
    assert "no results in eval/" in table.notes[0]


def test_steps_to_a_threshold_count_the_runs_that_never_reach_it(tmp_path):
    for seed, verdicts in enumerate([[1, 1], [1, 0], [0, 0]]):
        write_run(tmp_path / str(seed), recipe(f"seed={seed}"), verdicts)
    [arm] = arms_in(tmp_path)
    assert curve(arm, ACCURACY) == {0: [0, 0, 0], 2: [0.5, 0.25, 0], 4: [1, 0.5, 0]}
    assert default_threshold([arm]) == 0.25
    assert threshold_row(arm, 0.5)[1:] == ["2, 4, never", "4", "40.0 s"]
    assert threshold_row(arm, 0.9)[1:] == ["4, never, never", "never", "never"]


def test_linked_runs_are_found_and_damaged_ones_are_named(tmp_path):
    run = write_run(tmp_path / "runs" / "a", recipe())
    (tmp_path / "picked").mkdir()
    (tmp_path / "picked" / "link").symlink_to(run)
    assert find_runs(tmp_path / "picked") == [tmp_path / "picked" / "link"]
    (run / "metrics.jsonl").write_text('{"loss": 1}\n')
    with pytest.raises(InputError, match="line 1: no step"):
        read_run(run)
