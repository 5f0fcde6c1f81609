"""The options of each method. They live apart from the maths so that a recipe loads without torch."""

import functools
import operator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from flowbal.recipe import steps
from flowbal.recipe.base import MethodOptions


class FlowBalanceOptions(MethodOptions):
    name: Literal["flowbalance"] = "flowbalance"
    eta_a: float = Field(default=15, ge=0)
    """The advantage's weight in the energy."""
    beta_g: float = Field(default=1, ge=0)
    """The hindsight gain's weight in the energy; 0 needs no teacher, and keeps every response in one cell."""
    tau: float = Field(default=1, gt=0)
    """The target is the reference times `exp(energy / tau)`."""
    rho: float = Field(default=1, ge=0, le=1)
    """A response's log-ratio is divided by its length to this power: 1 is a token mean, 0 a sum."""
    gain_clip: float = Field(default=4, gt=0)
    """Each token's hindsight gain is kept within this many nats of 0."""
    sign_gate: bool = True
    """Multiply the gain by the advantage's sign, so that the teacher's confidence in a failure counts against it."""
    teacher_refresh_steps: int = Field(default=1, ge=0)
    """The hindsight weights become the policy's after every this many steps; 0 keeps the initial weights."""
    cells: Literal["group", "context"] = "group"
    """Which responses share a log Z: the whole group, or those with the same context (one left alone is masked)."""
    without_context: Literal["keep", "mask"] = "keep"
    """A response with no context is kept with a gain of 0, or masked."""
    skip_equal_rewards: bool = False
    """Run no pass for a group with equal rewards, instead of pulling it to the reference."""
    log_z_from: Literal["old", "current"] = "old"
    """Estimate log Z with the weights from before the step, or with those that are about to be updated."""
    loss_scale: float = Field(default=1, gt=0)
    """A factor on the loss; the paper has 0.5."""
    prior: Literal["reference", "old"] = "reference"
    """What the log-ratio and the gain are measured from; `old` needs no reference pass."""
    signal: Literal["advantage", "reward"] = "advantage"
    """`reward` puts the raw reward in the advantage's place, in the gate too."""
    eta_a_final: float | None = Field(default=None, ge=0)
    """`eta_a` moves linearly to this value."""
    beta_g_final: float | None = Field(default=None, ge=0)
    """`beta_g` moves linearly to this value."""
    schedule_steps: int = Field(default=180, ge=2)
    """The step at which `eta_a_final` and `beta_g_final` are reached."""

    def traits(self) -> dict[str, Any]:
        return {
            "uses_reference": self.prior == "reference",
            "uses_hindsight": bool(self.beta_g or self.beta_g_final),
            "teacher_refresh_steps": self.teacher_refresh_steps,
        }


class ClippedRatioOptions(MethodOptions):
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """A failure's token is pushed down until its ratio is `1 - clip_low`."""
    clip_high: float = Field(default=0.28, ge=0)
    """A success's token is pushed up until its ratio is `1 + clip_high`."""
    dual_clip: float | None = Field(default=3.0, gt=1)
    """A failure's token whose ratio is above this has no gradient."""
    kl_coef: float = Field(default=0, ge=0)
    """The weight of a KL term to the reference; above 0 it costs a reference pass, and no group is skipped."""
    skip_equal_rewards: bool = True
    """Run no pass for a group with equal rewards; its gradient is 0, so only the time changes."""

    def traits(self) -> dict[str, Any]:
        return {"uses_reference": self.kl_coef > 0}


class GrpoOptions(ClippedRatioOptions):
    name: Literal["grpo"] = "grpo"


class RlsdOptions(ClippedRatioOptions):
    name: Literal["rlsd"] = "rlsd"
    lam: float = Field(default=0.5, ge=0, le=1)
    """The teacher's share in each token's weight, at step 0."""
    lam_decay_steps: int = Field(default=60, ge=0)
    """`lam` falls linearly to 0 at this step, from which the method is GRPO; 0 keeps it constant."""
    weight_clip: float = Field(default=0.2, ge=0, lt=1)
    """The teacher's factor on a token is kept within this distance of 1."""
    teacher_refresh_steps: int = Field(default=20, ge=0)
    """The hindsight weights become the policy's after every this many steps; 0 keeps the initial weights."""

    def traits(self) -> dict[str, Any]:
        return super().traits() | {"uses_hindsight": self.lam > 0, "teacher_refresh_steps": self.teacher_refresh_steps}


class OpsdOptions(MethodOptions):
    name: Literal["opsd"] = "opsd"
    top_k: int = Field(default=100, ge=1)
    """The KL is taken over this many of the policy's likeliest tokens, and one bucket for the rest."""
    kl_cap: float | None = Field(default=0.06, gt=0)
    """A position whose KL is above this has no gradient."""
    teacher_refresh_steps: int = Field(default=0, ge=0)
    """The hindsight weights become the policy's after every this many steps; 0 keeps the initial weights."""

    def traits(self) -> dict[str, Any]:
        return {"uses_hindsight": True, "top_k": self.top_k, "teacher_refresh_steps": self.teacher_refresh_steps}


class FlowRlOptions(MethodOptions):
    name: Literal["flowrl"] = "flowrl"
    eta_a: float = Field(default=15, ge=0)
    """The advantage's weight in the energy."""
    weight_clip: float = Field(default=0.2, ge=0, lt=1)
    """A response's weight, its probability now over that before the step, is kept within this distance of 1."""

    def traits(self) -> dict[str, Any]:
        return {"uses_reference": True}


class CustomOptions(MethodOptions):
    name: str
    """A subclass of `flowbal.methods.Method`, as `file.py:Class` or `package.module:Class`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The class's own settings."""


def _kind(method: Any) -> str:
    name = method.get("name", "flowbalance") if isinstance(method, dict) else getattr(method, "name", method)
    return "custom" if ":" in str(name) else str(name)


BUILT_IN: dict[str, type[MethodOptions]] = {
    options.model_fields["name"].default: options
    for options in (FlowBalanceOptions, GrpoOptions, RlsdOptions, OpsdOptions, FlowRlOptions, *steps.METHODS)
}
if TYPE_CHECKING:
    AnyMethodOptions = MethodOptions
else:
    _tagged = [Annotated[options, Tag(name)] for name, options in (BUILT_IN | {"custom": CustomOptions}).items()]
    AnyMethodOptions = Annotated[functools.reduce(operator.or_, _tagged), Discriminator(_kind)]
