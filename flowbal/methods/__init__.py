"""The objectives, as pure tensor maths: one file for each."""

from flowbal.methods.base import Loss, Method, Needs, Outcome, Policy, Scores
from flowbal.methods.flow_of_reasoning import FlowOfReasoning
from flowbal.methods.flowbalance import FlowBalance
from flowbal.methods.flowrl import FlowRl
from flowbal.methods.grpo import Grpo
from flowbal.methods.maths import advantages, sum_losses
from flowbal.methods.opsd import Opsd
from flowbal.methods.ppo import Ppo
from flowbal.methods.rlsd import Rlsd
from flowbal.methods.stepwise import Imitation
from flowbal.plugins import load_subclass
from flowbal.recipe.base import MethodOptions
from flowbal.recipe.methods import CustomOptions

__all__ = ["Loss", "Method", "Needs", "Outcome", "Policy", "Scores", "advantages", "build_method", "sum_losses"]

BUILT_IN: dict[str, type[Method]] = {
    "flowbalance": FlowBalance,
    "grpo": Grpo,
    "rlsd": Rlsd,
    "opsd": Opsd,
    "flowrl": FlowRl,
    "for": FlowOfReasoning,
    "sft": Imitation,
    "star": Imitation,
    "ppo": Ppo,
}


def build_method(options: MethodOptions) -> Method:
    if not isinstance(options, CustomOptions):
        return BUILT_IN[options.name](options)
    return load_subclass(options.name, Method, "method.name")(options)
