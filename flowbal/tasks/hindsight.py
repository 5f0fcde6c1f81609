"""Chooses what the teacher is shown for each response, and builds the teacher's prompts. Only learners see them."""

import re

from flowbal.recipe.schema import Hindsight
from flowbal.records import Group, Problem, Tokens
from flowbal.tasks.prompts import Prompter

GAP = "\n[...]\n"


class HindsightPrompter:
    def __init__(self, prompter: Prompter, settings: Hindsight, max_tokens: int, own_context: bool) -> None:
        self.prompter, self.settings, self.max_tokens, self.own_context = prompter, settings, max_tokens, own_context
        self.control_tokens = re.compile("|".join(map(re.escape, prompter.control_ids.values())) or r"(?!)")

    def attach(self, group: Group) -> None:
        """Fills in a graded group's hindsight prompts, and each response's choice among them."""
        source, contexts = self._contexts(group)
        numbers: dict[str, int] = {}
        for context in dict.fromkeys(filter(None, contexts)):
            if (prompt := self.prompt(group.problem, context)) is not None:
                numbers[context] = len(group.hindsight_prompts)
                group.hindsight_prompts.append(prompt)
        for response, own in zip(group.responses, contexts, strict=True):
            response.context = numbers.get(own) if own else None
        group.context_source = source if numbers else None

    def _contexts(self, group: Group) -> tuple[str, list[str | None]]:
        problem, responses, source = group.problem, group.responses, self.settings.context
        if source == "auto":
            source = "solution" if problem.solution else "success"
        if source != "success":
            return source, [problem.solution if source == "solution" else problem.answer] * len(responses)
        successes = [i for i, response in enumerate(responses) if response.success]
        return source, [
            next((responses[donor].text for donor in successes if donor != i or self.own_context), None)
            for i in range(len(responses))
        ]

    def prompt(self, problem: Problem, context: str) -> Tokens | None:
        """Too long a context loses its middle, so that its conclusion, the request and the chat header survive.

        None if there is no room for any of it.
        """
        while self.control_tokens.search(context):  # a response that spells out a control token must not end the turn
            context = self.control_tokens.sub("", context)
        before, after = (
            part.replace("{problem}", problem.problem) for part in self.settings.template.split("{context}")
        )
        kept = len(context)
        while kept > 0:
            shown = context if kept == len(context) else context[: kept // 2] + GAP + context[kept // 2 - kept :]
            tokens = self.prompter.encode([self.prompter.render(problem, before + shown + after)])[0]
            if len(tokens) <= self.max_tokens:
                return tokens
            shown_tokens = max(1, len(self.prompter.encode([shown])[0]))
            kept = min(kept - 1, int(kept * (1 - (len(tokens) - self.max_tokens) / shown_tokens)))
        return None
