import dataclasses
import re
from pathlib import Path
from typing import get_args

import pytest

import flowbal
from flowbal.recipe.base import Section
from flowbal.recipe.methods import GrpoOptions

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()


def names_under(heading):
    """The names in one column of the table of settings."""
    section = PAGE.split("\n## Settings\n")[1].split("\n## ")[0]
    header, _, *rows = [line.split("|") for line in section.splitlines() if line.startswith("|")]
    column = [cell.strip() for cell in header].index(heading)
    names = {name for row in rows for name in re.findall(r"`([^`]+)`", row[column])}
    assert names
    return names


def keys_of(section):
    for name, field in section.model_fields.items():
        yield name
        kinds = [GrpoOptions] if name == "method" else [field.annotation, *get_args(field.annotation)]
        for kind in kinds:
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from (f"{name}.{key}" for key in keys_of(kind))


def test_the_flowbal_keys_are_in_the_schema():
    assert not names_under("flowbal") - set(keys_of(flowbal.Recipe))


def test_the_trl_names_are_fields_of_its_config():
    config = pytest.importorskip("trl").GRPOConfig
    assert not names_under("TRL's GRPOConfig") - {field.name for field in dataclasses.fields(config)}


def test_the_recipe_loads(tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    path = tmp_path / "recipe.yaml"
    path.write_text(text)
    recipe = flowbal.load_recipe(path)
    assert recipe.method.name == "grpo"
    assert recipe.rollout.prompts_per_step / recipe.learner.updates_per_step == 256
