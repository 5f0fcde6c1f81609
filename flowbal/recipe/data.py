"""Where problems come from."""

from typing import Any

from pydantic import Field, model_validator

from flowbal.recipe.base import Section


class Columns(Section):
    """Only needed for unusual names. A dot reaches into a nested column."""

    problem: str | None = None
    """The question: text, or a list of chat messages."""
    answer: str | None = None
    """The gold answer."""
    solution: str | None = None
    """A worked solution, used as hindsight context."""
    id: str | None = None
    """The problem's name."""


class Source(Section):
    """A data set. A plain string stands for `{source: ...}`."""

    source: str = Field(min_length=1)
    """A file, a hub id, a named benchmark, a built-in task, or an environment as `file.py:Class`."""
    name: str | None = None
    """Its name in metrics and reports. A benchmark's name gives a local file that benchmark's settings."""
    split: str | None = None
    """By default the training split for training, and the test split for evaluation."""
    subset: str | None = None
    """The configuration of a hub data set that has several, or the variant of a step-wise task."""
    columns: Columns = Field(default_factory=Columns)
    instruction: str | None = None
    """The line after each question. By default it asks for stepwise reasoning and a boxed answer."""
    max_problems: int | None = Field(None, ge=1)
    """Use only the first so many problems."""

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value
