from docs import reference


def test_the_reference_is_current():
    assert reference.page() == (reference.ROOT / "docs" / "recipe.md").read_text(), "run python docs/reference.py"
