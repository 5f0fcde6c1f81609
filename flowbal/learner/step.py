"""One step on one rank: score what the method needs, accumulate its gradient, update.

Every rank gets every group and works out the same schedule of passes, so ranks never disagree about a collective.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flowbal.learner.engine import Engine
from flowbal.learner.memory import Budget
from flowbal.learner.packing import FILLER, Batch, Bundle, Key, Round, filler, schedule
from flowbal.learner.scorer import Scored
from flowbal.learner.tally import Tally, from_all_ranks
from flowbal.learner.views import Views
from flowbal.methods import Method, Needs, Outcome, Policy, Scores
from flowbal.model.files import Shape
from flowbal.recipe.schema import Recipe
from flowbal.records import Group

MISMATCH = "mismatch/logprob_abs"


@dataclass(frozen=True)
class Setup:
    """What stays the same from step to step."""

    recipe: Recipe
    shape: Shape
    method: Method
    engine: Engine
    views: Views
    budget: Budget


@dataclass
class Work:
    group: Group
    update: int
    needs: Needs
    scores: Scores


class Step:
    def __init__(self, setup: Setup, number: int) -> None:
        self.setup, self.number = setup, number
        self.device, self.rank, self.ranks = setup.engine.device, dist.get_rank(), dist.get_world_size()
        self.work: dict[int, Work] = {}
        self.tally = Tally(self.device)

    def feed(self, groups: Sequence[Group]) -> None:
        """Takes groups as they finish. The weights stay as they are until `finish`."""
        views, recompute_old = self.setup.views, self.setup.recipe.learner.recompute_old
        arrived = [self._admit(group) for group in groups]
        self._score(arrived, "reference", views.reference, lambda work: work.needs.reference)
        self._score(arrived, "hindsight", views.hindsight, lambda work: work.needs.hindsight)

        def old(work: Work) -> Sequence[int]:
            needs = work.needs  # before the first update, the current weights are the old ones
            return sorted(
                {*needs.old, *(needs.policy if recompute_old else ()), *(() if work.update else needs.current)}
            )

        self._score(arrived, "old", views.policy, old)
        first = [work for work in arrived if work.update == 0]
        for work in first:
            work.scores.current = {i: work.scores.old[i] for i in work.needs.current}
        self._train(first)

    def finish(self) -> dict[str, float]:
        settings = self.setup.recipe.learner
        lr = settings.rate(self.number, self.setup.recipe.steps)
        everything = [self.work[index] for index in sorted(self.work)]
        if not any(work.needs.policy for work in everything if work.update == 0):
            self._score(everything[:1], "current", self.setup.views.policy, lambda _: [0])
            self._compare_with_sampler(everything[0], {0: everything[0].scores.current[0]})
        norms, denominators = [], {}
        for update in range(settings.updates_per_step):
            batch = [work for work in everything if work.update == update]
            if update:
                self._score(batch, "current", self.setup.views.policy, lambda work: work.needs.current)
                self._train(batch)
            if denominator := sum(work.needs.denominator for work in batch):
                denominators[update] = denominator
                with self.tally.timed("update"):
                    norms.append(self.setup.engine.update(denominator, lr))
        self.setup.views.after_step(self.number)
        metrics = self.tally.metrics(denominators)
        if self.setup.method.uses_hindsight and not self.setup.method.top_k:
            metrics.setdefault("hindsight/gain", 0.0)  # no response had a context
        return metrics | {
            "grad_norm": fmean(norms or [0]),
            "learner/lr": lr,
            "learner/skipped_updates": sum(map(math.isnan, norms)),
            "learner/trained_share": fmean(len(w.needs.policy) / len(w.group.responses) for w in everything),
        }

    def _admit(self, group: Group) -> Work:
        recipe, responses = self.setup.recipe, group.responses
        prompts = recipe.rollout.prompts_per_step
        update = group.index % prompts * recipe.learner.updates_per_step // prompts
        outcome = Outcome(
            step=self.number,
            rewards=[response.reward for response in responses],
            lengths=[len(response.tokens) for response in responses],
            contexts=[response.context for response in responses],
            trajectories=group.trajectories,
            steps=recipe.steps,
        )
        sampled = {i: torch.tensor(response.logprobs, device=self.device) for i, response in enumerate(responses)}
        on_policy = update == 0 and all(response.versions[0] == self.number - 1 for response in responses)
        scores = Scores(outcome, sampled, old=dict(sampled), on_policy=on_policy)
        self.work[group.index] = work = Work(group, update, self.setup.method.needs(outcome), scores)
        return work

    def _score(
        self, batch: list[Work], view: str, score: Callable[[Batch], Tensor], wanted: Callable[[Work], Sequence[int]]
    ) -> None:
        """Fills in one view of the groups' scores, on every rank."""
        keys = [(work.group.index, i) for work in batch for i in wanted(work)]
        if not keys:
            return
        with self.tally.timed("score"):
            lengths = [self.work[index].scores.outcome.lengths[i] for index, i in keys]
            flat = torch.zeros(sum(lengths), device=self.device)
            parts = dict(zip(keys, flat.split(lengths), strict=True))
            for shares in self._rounds(self._bundles(keys, view == "hindsight"), self.setup.budget.scoring_tokens):
                packed = self._pack(shares[self.rank], passes=1)
                for key, logprobs in packed.by_key(score(packed)[:, 0]).items():
                    if key in parts:
                        parts[key].copy_(logprobs)
            dist.all_reduce(flat)
        for (index, i), logprobs in parts.items():
            getattr(self.work[index].scores, view)[i] = logprobs

    def _train(self, batch: list[Work]) -> None:
        method, engine = self.setup.method, self.setup.engine
        keys = [(work.group.index, i) for work in batch for i in work.needs.policy]
        rounds = self._rounds(self._bundles(keys, hindsight=False), self.setup.budget.training_tokens)
        elsewhere = self._score_divided(keys, rounds) if method.whole_groups else {}
        for shares in rounds:
            with self.tally.timed("train"):
                packed = self._pack(shares[self.rank], passes=2 if self.setup.recipe.model.lora else 3)
                scored = engine.module(packed, top_k=method.top_k)
                teacher = self._teacher_top(shares, packed.by_key(scored.ids[:, 1:])) if method.top_k else {}
                losses = [
                    self._loss(self.work[index], part, elsewhere.get(index, {}))
                    for index, part in _policies(packed, scored, teacher).items()
                ]
                engine.backward(scored, sum(losses))

    def _score_divided(self, keys: list[Key], rounds: list[Round]) -> dict[int, dict[int, Policy]]:
        """The groups that span micro-batches, without gradient and on every rank."""
        batches = ({key[0] for b in share for key in b.continuations} for shares in rounds for share in shares)
        spans = Counter(index for indices in batches for index in indices)
        if not (divided := [key for key in keys if spans[key[0]] > 1]):
            return {}
        own: list[Any] = []
        with self.tally.timed("score"), torch.no_grad():
            for shares in self._rounds(self._bundles(divided, hindsight=False), self.setup.budget.scoring_tokens):
                packed = self._pack(shares[self.rank], passes=1)
                own += _policies(packed, self.setup.engine.module(packed), {}).items()
        found: dict[int, dict[int, Policy]] = defaultdict(dict)
        for index, part in chain(*from_all_ranks(own)):
            found[index] |= part
        return found

    def _loss(self, work: Work, policy: dict[int, Policy], whole: dict[int, Policy]) -> Tensor:
        loss = self.setup.method.loss(work.scores, whole | policy)
        self.tally.losses[work.update].append(loss.total.detach() * len(policy) / len(whole or policy))
        for name, values in loss.terms.items():
            self.tally.terms[name].append(values.detach().flatten().float())
        if work.update == 0:
            self._compare_with_sampler(work, {i: response.logprobs.detach() for i, response in policy.items()})
        return loss.total

    def _teacher_top(self, shares: Round, top_ids: dict[Key, Tensor]) -> dict[Key, Tensor]:
        """The teacher's log-probs of the tokens that the policy has just found likeliest."""
        budget, shape = self.setup.budget.scoring_tokens, self.setup.shape
        keys = [[key for bundle in share for key in bundle.continuations] for share in shares]
        plans = [schedule(self._bundles(own, hindsight=True), 1, budget, shape) for own in keys]
        found: dict[Key, Tensor] = {}
        for turn in range(max(map(len, plans))):
            bundles = plans[self.rank][turn][0] if turn < len(plans[self.rank]) else []
            packed = self._pack(bundles, passes=1)
            ids = torch.cat([top_ids[key] for key in packed.keys]) if bundles else None
            found |= packed.by_key(self.setup.views.hindsight(packed, ids))
        return found

    def _compare_with_sampler(self, work: Work, logprobs: dict[int, Tensor]) -> None:
        sampled = work.scores.sampled  # empty for an action that was replayed
        self.tally.terms[MISMATCH] += [(values - sampled[i]).abs() for i, values in logprobs.items() if len(sampled[i])]

    def _bundles(self, keys: list[Key], hindsight: bool) -> list[Bundle]:
        bundles: dict[tuple[int, int | None], Bundle] = {}
        for index, i in keys:
            group = self.work[index].group
            context = group.responses[i].context if hindsight else None
            if hindsight and context is None:
                raise ValueError("the method asks for hindsight scores of a response that has no context")
            prefix = group.prompt if context is None else group.hindsight_prompts[context]
            bundle = bundles.setdefault((index, context), Bundle(prefix, {}))
            bundle.continuations[index, i] = group.responses[i].tokens
            if (own := group.responses[i].prompt) is not None:
                bundle.contexts[index, i] = own
        return list(bundles.values())

    def _rounds(self, bundles: list[Bundle], max_tokens: int) -> list[Round]:
        return schedule(bundles, self.ranks, max_tokens, self.setup.shape)

    def _pack(self, bundles: list[Bundle], passes: int) -> Batch:
        self.tally.flop += passes * sum(bundle.flop(self.setup.shape) for bundle in bundles)
        return Batch(bundles or [filler()], self.device)


def _policies(packed: Batch, scored: Scored, teacher: dict[Key, Tensor]) -> dict[int, dict[int, Policy]]:
    """By group and response, without the filler."""
    policies: dict[int, dict[int, Policy]] = defaultdict(dict)
    for place, (key, values) in enumerate(packed.by_key(scored.logprobs).items()):
        head = None if scored.method_head is None else scored.method_head[place]
        if key != FILLER:
            top = values[:, 1:] if values.shape[1] > 1 else None
            policies[key[0]][key[1]] = Policy(values[:, 0], head, top, teacher.get(key))
    return policies
