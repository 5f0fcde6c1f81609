"""A method of your own: REINFORCE on standardised rewards, with a weight on the failures.

flowbal train quickstart method.name=examples/custom_method.py:Reinforce method.options.failure_weight=0.5
"""

from flowbal.methods import Loss, Method, Needs, Outcome, Policy, Scores, advantages, sum_losses
from flowbal.recipe.methods import CustomOptions


class Reinforce(Method[CustomOptions]):
    def needs(self, outcome: Outcome) -> Needs:
        # Only responses with a weight get a pass, but the loss is a mean over all tokens.
        trained = [index for index, weight in enumerate(self.weights(outcome)) if weight != 0]
        return Needs(denominator=sum(outcome.lengths), policy=trained)

    def loss(self, scores: Scores, policy: dict[int, Policy]) -> Loss:
        # `policy` may hold only a part of the group, so return a sum and leave the dividing to the learner.
        weights = self.weights(scores.outcome)
        return sum_losses(
            Loss(-weights[index] * response.logprobs.sum(), {"loss/logprob": response.logprobs})
            for index, response in policy.items()
        )

    def weights(self, outcome: Outcome) -> list[float]:
        failure_weight = self.options.options.get("failure_weight", 1.0)
        return [value if value > 0 else failure_weight * value for value in advantages(outcome.rewards)]
