"""The order in which a run meets its problems."""

import functools
import hashlib
import json

import numpy as np

from flowbal.records import Group, Problem, Tokens
from flowbal.tasks.prompts import derive_seed


class PromptStream:
    """One shuffled epoch after another. It has no cursor: a step's prompts follow from the seed and its number."""

    def __init__(self, problems: list[Problem], prompts: list[Tokens], seed: int, prompts_per_step: int) -> None:
        self.problems, self.prompts, self.seed, self.prompts_per_step = problems, prompts, seed, prompts_per_step
        self._order = functools.lru_cache(2)(self._shuffle)

    def groups(self, step: int) -> list[Group]:
        """The step's groups, still without responses."""
        groups = []
        for index in range((step - 1) * self.prompts_per_step, step * self.prompts_per_step):
            epoch, place = divmod(index, len(self.problems))
            chosen = self._order(epoch)[place]
            groups.append(Group(index, self.problems[chosen], self.prompts[chosen]))
        return groups

    def _shuffle(self, epoch: int) -> list[int]:
        # Unlike the newer generators, this one is promised never to change between NumPy's releases.
        generator = np.random.RandomState(derive_seed(self.seed, "epoch", epoch) % 2**32)
        return generator.permutation(len(self.problems)).tolist()


def fingerprint(problems: list[Problem]) -> str:
    digest = hashlib.sha256()
    for p in problems:
        digest.update(json.dumps([p.messages, p.problem, p.instruction, p.answer, p.solution]).encode())
        if p.environment:
            digest.update(json.dumps(p.extra).encode())
    return digest.hexdigest()
