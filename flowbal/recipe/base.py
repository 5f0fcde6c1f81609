"""What every section of a recipe has in common."""

from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator


class Section(BaseModel):
    """Unknown keys and values of the wrong type are errors. The string under a field is its documentation.

    A number may be in quotes, and a switch may be `yes` or `no`.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError(f"is not a switch, so it cannot be {str(value).lower()}")
        return value


class MethodOptions(Section):
    name: str
    importance_cap: float | None = Field(default=None, ge=1)
    """Weight the loss by learner probability over sampler probability, cut off at this value."""

    def traits(self) -> dict[str, Any]:
        """The attributes of `Method` that these options decide. A plan reads them too, without torch."""
        return {}
