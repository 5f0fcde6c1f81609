"""Recipes as users write them, and as they get them wrong (pitfall 24)."""

import subprocess
import sys

import pytest

from flowbal.cli import main
from flowbal.errors import InputError
from flowbal.recipe.loader import dump_recipe, load_recipe, shipped_recipes


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def test_an_exponent_is_a_float_in_a_file_and_on_the_command_line(tmp_path):
    file = write(tmp_path / "a.yaml", "extends: quickstart\nlearner: {lr: 1e-6}")
    assert load_recipe(file).learner.lr == 1e-6
    assert load_recipe(file, ["learner.lr=3E-7"]).learner.lr == 3e-7


def test_quoted_numbers_and_yes_are_understood(tmp_path):
    text = "extends: quickstart\nsteps: '7'\ndeterministic: no\nlearner: {lr: '1e-6', zero_stage: '3'}"
    recipe = load_recipe(write(tmp_path / "a.yaml", text))
    assert (recipe.steps, recipe.deterministic, recipe.learner.lr, recipe.learner.zero_stage) == (7, False, 1e-6, 3)


def test_extends_merges_mappings_and_replaces_the_rest(tmp_path):
    write(tmp_path / "base.yaml", "extends: quickstart\nmodel: {lora: {rank: 8, targets: [q_proj, v_proj]}}")
    file = write(tmp_path / "sub" / "a.yaml", "extends: ../base.yaml\nmodel: {lora: {targets: [o_proj]}}")
    lora = load_recipe(file).model.lora
    assert (lora.rank, lora.targets) == (8, ["o_proj"])
    assert load_recipe(file, ["model.lora=null"]).model.lora is None
    assert load_recipe(file, ["data.train.max_problems=3"]).data.train.source == "sums"


def test_files_are_looked_for_beside_the_recipe_that_names_them(tmp_path):
    data, reward = write(tmp_path / "d.csv", ""), write(tmp_path / "r.py", "")
    write(
        tmp_path / "base.yaml",
        "extends: quickstart\ndata: {train: d.csv}\nreward: r.py:f\neval: {data: [{source: d.csv}]}",
    )
    recipe = load_recipe(write(tmp_path / "sub" / "a.yaml", "extends: ../base.yaml"))
    assert (recipe.data.train.source, recipe.eval.data[0].source, recipe.reward) == (
        str(data),
        str(data),
        f"{reward}:f",
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    file = write(tmp_path / "a.yaml", "extends: quickstart\r\n\r\noutput_dir: läufe\r\n", encoding)
    assert load_recipe(file).output_dir == "läufe"


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_survives_being_written_out(tmp_path, name):
    recipe = load_recipe(name)
    assert load_recipe(write(tmp_path / "resolved.yaml", dump_recipe(recipe))) == recipe


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learner.lrr=1", "learner.lrr: unknown key; did you mean learner.lr?"),
        ("learner.learning_rate=1", "did you mean learner.lr?"),
        ("rollout.n=4", "did you mean rollout.responses_per_prompt?"),
        ("method=grpo", "did you mean method.name=grpo?"),
        ("lr=1", "lr: unknown key; did you mean learner.lr?"),
        ("rolout.workers=2", "rolout: unknown key; did you mean rollout?"),
        ("method.eta=3", "did you mean method.eta_a?"),
        ("method.name=grop", "did you mean grpo?"),
        ("learner.lr=fast", "learner.lr: should be a valid number, not 'fast'"),
        ("learner.lr=.nan", "learner.lr: should be a finite number"),
        ("steps=0", "steps: should be at least 1"),
        ("learner.zero_stage=4", "learner.zero_stage: should be less than or equal to 3"),
        ("learner.workers=true", "learner.workers: is not a switch"),
        ("steps=2.5", "steps: should be a valid integer"),
        ("rollout.top_p=0.9", "rollout.top_p: must be 1: cutting the tail biases the gradient"),
        ("rollout.temperature=0", "rollout.temperature: should be greater"),
        ("learner.updates_per_step=5", "learner.updates_per_step (5) is more than rollout.prompts_per_step (4)"),
        ("hindsight.template=no slots", "hindsight.template: needs {problem}"),
        ("steps", "write key=value"),
        ("data.train=gone.parquet", "data.train: gone.parquet"),
        ("eval.data=[gone.csv]", "eval.data: gone.csv"),
        ("reward=gone.py:f", "reward: "),
        ("method.name=gone.py:M", "method.name: there is no file gone.py"),
        ("data.train=~nobody-at-all/a.csv", "data.train: ~nobody-at-all/a.csv"),
        ("model.name=./gone", "model.name: ./gone is not a folder"),
    ],
)
def test_bad_input_exits_2_and_names_the_key(tmp_path, capsys, override, message):
    assert main(["train", "quickstart", f"output_dir={tmp_path / 'run'}", override]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_error_waits_for_no_heavy_import():
    code = "import sys, flowbal.cli as c; c.main(['train', 'quickstart', 'data.train=gone.csv']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "flowbal.run.train" in loaded
    assert not {"torch", "ray", "transformers", "datasets"} & set(loaded)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a recipe is a YAML mapping"),
        ("steps: 1\nsteps: 2", 'duplicate key "steps"'),
        ("steps: [1", "not valid YAML"),
        ("seed:\xa00\nsteps: 1", "no-break spaces"),
        ("extends: a.yaml", "extends itself"),
        ("extends: quickstrat", "did you mean quickstart?"),
        ("steps: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested more than 32 deep"),
        ("a: &a [*a]", "nested more than 32 deep"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25)),
            "100,000 values",
        ),
        ("#" * 2**21, "bytes at most"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError) as refusal:
        load_recipe(write(tmp_path / "a.yaml", text))
    assert message in str(refusal.value)
