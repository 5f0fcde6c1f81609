"""The paper-scale recipes."""

import pytest

from flowbal.methods import build_method
from flowbal.recipe.loader import flatten, load_recipe, shipped_recipes
from tests.methods.support import METHODS, Example, learn

NAMES = [name for name in shipped_recipes() if name.startswith("qwen3-")]


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_matches_its_path(name):
    recipe = load_recipe(name)
    assert recipe.output_dir == f"runs/{name}"
    assert recipe.model.name.lower() == f"qwen/{name.split('/')[0]}"


@pytest.mark.parametrize("size", ["qwen3-4b", "qwen3-8b"])
@pytest.mark.parametrize("method", METHODS)
def test_methods_differ_in_nothing_but_the_objective(size, method):
    base, recipe = (flatten(load_recipe(name).model_dump()) for name in ("paper", f"{size}/{method}"))
    changed = {key for key, value in recipe.items() if not key.startswith("method.") and value != base[key]}
    assert recipe["method.name"] == method
    assert changed <= {"output_dir", "model.name", "learner.recompute_old"}


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("qwen3-4b/flowbalance_released", 152.384975),
        ("qwen3-8b/flowbalance_released", 152.384975),
        ("qwen3-4b/flowbalance_paper", 76.816448),
        ("qwen3-8b/flowbalance_paper", 76.816448),
        ("qwen3-8b/flowrl_group_log_z", 162.414963),
    ],
)
def test_a_recipe_reaches_the_form_that_it_names(name, loss):
    method = build_method(load_recipe(name).method)
    assert learn(method, Example(contexts=(1, 0, 0, 0))).loss == pytest.approx(loss, abs=1e-6)
