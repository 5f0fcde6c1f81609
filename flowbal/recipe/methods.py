"""The options of each method. They live apart from the maths so that a recipe loads without torch."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from flowbal.recipe.base import Section


class MethodOptions(Section):
    name: str
    importance_cap: float | None = Field(None, ge=1)
    """Weight the loss by learner probability over sampler probability, cut off at this value."""


class FlowBalanceOptions(MethodOptions):
    name: Literal["flowbalance"] = "flowbalance"
    teacher_refresh_steps: int = Field(1, ge=0)
    """The hindsight weights become the policy's after every this many steps; 0 keeps the initial weights."""


class GrpoOptions(MethodOptions):
    name: Literal["grpo"] = "grpo"


class RlsdOptions(MethodOptions):
    name: Literal["rlsd"] = "rlsd"


class OpsdOptions(MethodOptions):
    name: Literal["opsd"] = "opsd"


class FlowRlOptions(MethodOptions):
    name: Literal["flowrl"] = "flowrl"


class CustomOptions(MethodOptions):
    name: str
    """A subclass of `flowbal.methods.Method`, as `file.py:Class` or `package.module:Class`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The class's own settings."""


def _kind(method: Any) -> str:
    name = method.get("name", "flowbalance") if isinstance(method, dict) else getattr(method, "name", method)
    return "custom" if ":" in str(name) else str(name)


AnyMethodOptions = Annotated[
    Annotated[FlowBalanceOptions, Tag("flowbalance")]
    | Annotated[GrpoOptions, Tag("grpo")]
    | Annotated[RlsdOptions, Tag("rlsd")]
    | Annotated[OpsdOptions, Tag("opsd")]
    | Annotated[FlowRlOptions, Tag("flowrl")]
    | Annotated[CustomOptions, Tag("custom")],
    Discriminator(_kind),
]
