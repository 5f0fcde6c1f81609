from pathlib import Path

import pytest

from flowbal.errors import InputError
from tests.methods.support import Example, learn, make_method

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_method.py"


def test_the_example_is_on_policy_grpo_with_its_own_weight_on_failures():
    grpo = learn(make_method("grpo"), Example(on_policy=True)).gradient
    custom = learn(make_method(f"{EXAMPLE}:Reinforce", options={"failure_weight": 0.5}), Example())
    assert custom.gradient == pytest.approx([value if value < 0 else value / 2 for value in grpo])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("math:sqrt", "is not a subclass"),
        ("pathlib:Path", "is not a subclass"),
        ("flowbal.methods:Method", "lacks loss and needs"),
        (f"{EXAMPLE}:Missing", "cannot load"),
    ],
)
def test_anything_but_a_whole_method_is_refused(name, message):
    with pytest.raises(InputError, match=f"method.name: .*{message}"):
        make_method(name)
