"""The grid and the report, with a stand-in for training that writes run folders."""

import csv
import html
import json
import re
from pathlib import Path

import pytest

import flowbal
from flowbal.cli import main
from flowbal.errors import InputError
from flowbal.evaluation import report
from flowbal.run.compare import compare, plan_grid
from tests.evaluation.folders import BASE, recipe, write_results, write_run

GRID = ["compare", "base.yaml", "--vary", "method.name=flowbalance,grpo", "--seeds", "0,1"]
REPORT = Path("runs/compare/report")


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """The recipes that were given to `train`."""
    calls = []

    def train(settings):
        calls.append(settings)
        if not Path(settings.output_dir).exists():
            write_run(settings.output_dir, settings)

    def evaluate(folder, benchmarks):
        for name in benchmarks:
            write_results(folder / "benchmarks" / "step-000004" / f"{name}.jsonl", [[1, 0], [0, 0]])

    monkeypatch.chdir(tmp_path)
    Path("base.yaml").write_text(json.dumps(BASE))
    monkeypatch.setitem(vars(flowbal), "train", train)
    monkeypatch.setitem(vars(flowbal), "evaluate", evaluate)
    monkeypatch.setattr(report, "draw", lambda *args, **options: None)  # slow, and tested below
    return calls


def read_csv(path):
    return list(csv.reader(path.read_text(encoding="utf-8").splitlines()))


def test_a_mistyped_benchmark_is_refused_before_any_training(trained, capsys):
    assert main([*GRID, "--benchmarks", "math50"]) == 2
    assert "did you mean math500?" in capsys.readouterr().err
    assert trained == []


def test_a_grid_trains_seed_by_seed_and_its_folder_gives_the_same_report(trained, capsys):
    assert main([*GRID, "learner.lr=1e-5", "wandb.project=p", "--benchmarks", "aime24,math500"]) == 0
    names = [f"base_{method}/seed-{seed}" for seed in (0, 1) for method in ("flowbalance", "grpo")]
    assert [(one.output_dir, one.wandb.name) for one in trained] == [(f"runs/compare/{name}", name) for name in names]
    assert [one.wandb.group for one in trained] == ["compare/base_flowbalance", "compare/base_grpo"] * 2
    assert [(one.seed, one.learner.lr) for one in trained] == [(0, 1e-5)] * 2 + [(1, 1e-5)] * 2
    assert read_csv(REPORT / "table.csv")[:2] == [
        ["method", "runs", "step", "aime24@2", "aime24@2 sd", "math500@2", "math500@2 sd", "Avg", "Avg sd"],
        ["flowbalance", "2", "4", *["50.0", "0.0"] * 3],
    ]
    assert read_csv(REPORT / "differences.csv")[-1] == ["flowbalance", "grpo", "Avg", "0.0", "0.0", "0.0", "noise"]
    printed = capsys.readouterr().out
    assert main(["compare", "runs/compare"]) == 0
    assert capsys.readouterr().out == printed and len(trained) == 4


def test_axes_multiply_and_values_may_hold_commas(trained):
    Path("other.yaml").write_text("extends: base.yaml\nsteps: 2\nseed: 7")
    axes = ["--vary", "eval.data=[a,b],[c]", "--vary", "learner.lr=1e-6,0", "--vary", 'reward="a,b.py:f"']
    assert main(["compare", "base.yaml", "other.yaml", *axes]) == 0
    found = {(one.seed, len(one.eval.data), one.learner.lr, one.reward) for one in trained}
    assert found == {(seed, sets, lr, "a,b.py:f") for seed in (0, 7) for sets in (1, 2) for lr in (1e-6, 0)}


def test_every_value_gets_its_own_folder_inside_the_output(trained):
    names = ["../../x", "a/b", "a-b", "A-B", "é" * 300, "x" * 300, "x" * 301, "1"]
    grid = plan_grid(["base.yaml"], {"model.name": names}, [], [], Path("out"))
    folders = [Path(one.output_dir).parent for one in grid]
    assert [one.model.name for one in grid] == names and len({one.name.lower() for one in folders}) == len(names)
    assert all(one.parent == Path("out") and len(one.name) < 200 for one in folders)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("base.yaml --vary method.name=grpo,gpro", "did you mean grpo"),
        ("base.yaml --vary learner.lr=1e-6,-1", "learner.lr=-1"),
        ("base.yaml --vary learner.lr", "lists no values"),
        ("base.yaml --vary learner.lr=1,1.0", "the same recipe"),
        ("base.yaml --vary steps=1 --vary steps=2", "twice"),
        ("base.yaml --vary steps=1,2 steps=3", "both varied and set"),
        ("base.yaml --vary seed=1,2", "--seeds"),
        ("base.yaml --seeds 1,1", "different values"),
        ("base.yaml --seeds 0,x", "seed: should be a valid integer"),
        ("base.yaml output_dir=x", "--output"),
        ("base.yaml --baseline ppo", "'flowbalance'"),
        ("base.yaml --threshold 50", "from 0 to 1"),
        ("base.yaml --output base.yaml", "cannot write"),
        ("base.yaml missing", "no recipe file"),
        (".", "holds no runs"),
        ("steps=3", "name a recipe"),
    ],
)
def test_bad_input_is_refused_before_any_training(trained, capsys, arguments, cause):
    assert main(["compare", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err and not trained and not Path("runs").exists()


def test_someone_elses_report_folder_is_left_alone(trained, capsys):
    REPORT.mkdir(parents=True)
    (REPORT / "index.html").write_text("mine")
    assert main(GRID) == 2
    assert "not a flowbal report" in capsys.readouterr().err
    assert not trained and (REPORT / "index.html").read_text() == "mine"


@pytest.mark.parametrize(("error", "status"), [(MemoryError("no room"), 1), (InputError("no room"), 2)])
def test_a_failed_run_does_not_cost_the_others(trained, monkeypatch, capsys, error, status):
    def train(settings, train=flowbal.train):
        if (settings.method.name, settings.seed) == ("grpo", 0):
            raise error
        train(settings)

    monkeypatch.setitem(vars(flowbal), "train", train)
    assert main(GRID) == status
    assert "1 of 4 runs failed:\n  runs/compare/base_grpo/seed-0: no room" in capsys.readouterr().err
    assert [row[:2] for row in read_csv(REPORT / "table.csv")[1:]] == [["flowbalance", "2"], ["grpo", "1"]]
    assert "unfinished (step 0 of 4)" in (REPORT / "report.md").read_text(encoding="utf-8")


def test_a_run_that_was_told_to_stop_stops_the_grid(trained, monkeypatch):
    monkeypatch.setitem(vars(flowbal), "train", lambda settings: write_run(settings.output_dir, settings, steps=1))
    assert main(GRID) == 1
    assert len(list(Path("runs").rglob("metrics.jsonl"))) == 1


def test_names_and_responses_stay_text_in_every_format(tmp_path):
    markup = "<script>alert(1)</script> ![a](b) | $\\frac{$ \x1b[2J"
    for index, name in enumerate(["_a.py:A", f"=1+1:{markup}"]):
        settings = recipe(f"method={json.dumps({'name': name})}")
        write_run(tmp_path / str(index), settings, name="@sum", response=markup + "\ud83d" + "x" * 30_000 + "the end")
    printed = str(compare(tmp_path))
    folder = tmp_path / "report"
    page, markdown = ((folder / name).read_text(encoding="utf-8") for name in ("index.html", "report.md"))
    assert (
        "<script" not in page and html.escape(markup) in page and "characters left out]" in page and "the end" in page
    )
    links = re.findall(r'(?:src|href)="([^"]*)', page)
    assert len(links) == 3 and all(link.startswith("data:") for link in links)
    assert r"\<script\>alert(1)\</script\> \!\[a]\(b) \| \$" in markdown
    header, _, row = read_csv(folder / "table.csv")
    assert header[3] == "'@sum" and row[0].startswith("'=1+1")
    assert "\x1b" not in printed + markdown
    figure = (folder / "accuracy.svg").read_text(encoding="utf-8")
    assert "<script" not in figure and "_a.py:A" in figure
    assert (folder / "accuracy.png").read_bytes().startswith(b"\x89PNG")
