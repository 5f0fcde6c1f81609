"""The wheel works by itself, outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from flowbal.cli import main
from flowbal.recipe.loader import SHIPPED, dump_recipe, load_recipe
from tests.support.runs import metrics

ROOT = Path(__file__).parents[2]


def test_the_wheel_trains_a_shipped_recipe_by_name_and_reports_on_it(tiny_model, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("flowbal-*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"flowbal"}
        wheel.extractall(site := tmp_path / "site")

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    assert python("-c", "from flowbal.recipe.loader import SHIPPED; print(SHIPPED)").startswith(str(site))
    python("-m", "flowbal", "train", "quickstart", f"model.name={tiny_model}", "steps=1", "cluster.device=cpu")
    assert [row["step"] for row in metrics(tmp_path / "runs" / "quickstart")] == [0, 1]
    assert "index.html" in python("-m", "flowbal", "compare", "runs")


def test_the_json_schema_takes_every_recipe_and_marks_mistakes(capsys):
    assert main(["schema"]) == 0
    validator, read = jsonschema.Draft202012Validator(json.loads(capsys.readouterr().out)), YAML(typ="safe").load
    for path in [*SHIPPED.rglob("*.yaml"), *ROOT.glob("examples/*.yaml")]:
        validator.validate(read(path))
        validator.validate(read(dump_recipe(load_recipe(path))))
    for mistake in ("learner: {lrr: 1}", "rollout: {engine: sglang}", "method: {name: grpo, tau: 1}", "steps: many"):
        with pytest.raises(jsonschema.ValidationError):
            validator.validate(read(mistake))
