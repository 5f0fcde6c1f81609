"""An arm of a comparison is the runs of one recipe with different seeds. It is labelled by what sets it apart."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from flowbal.errors import InputError
from flowbal.evaluation.runs import Run
from flowbal.recipe.changes import is_resource
from flowbal.recipe.loader import flatten
from flowbal.recipe.schema import Recipe
from flowbal.recipe.steps import METHODS, Task

BOOKKEEPING = {"seed", "output_dir", "wandb", "versions", "checkpoint", "profile_step"}
TRAINING = ("steps", "data.", "learner.", "rollout.", "model.lora", "eval.every")


@dataclass(frozen=True)
class Arm:
    label: str
    runs: list[Run]  # by seed, each seed once

    @property
    def counted(self) -> list[Run]:
        """An unfinished run would drag down the mean of the finished ones."""
        return [run for run in self.runs if run.finished] or self.runs


def settings(recipe: Recipe, *, resources: bool) -> dict[str, str]:
    flat = flatten(recipe.model_dump(exclude=BOOKKEEPING))
    return {key: show(value) for key, value in flat.items() if resources or not is_resource(key)}


def show(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(show, value))}]"
    if isinstance(value, dict):
        return " ".join(f"{key}={show(item)}" for key, item in flatten(value).items() if item is not None)
    if isinstance(value, float):  # a default of 5 comes back from a run's folder as 5.0, and is the same setting
        return repr(value).removesuffix(".0")
    return value if isinstance(value, str) else json.dumps(value, default=str)


def form_arms(runs: Sequence[Run]) -> list[Arm]:
    found = []
    for alike in _split(runs, resources=False):
        if len({run.recipe.seed for run in alike}) == len(alike):
            found.append((alike, settings(alike[0].recipe, resources=False)))
            continue
        # Runs with one seed are no independent repeats: they compare resources, or else are copies.
        for same in _split(alike, resources=True):
            copies, seen = defaultdict(list), Counter[int]()
            for run in same:
                seen[run.recipe.seed] += 1
                copies[seen[run.recipe.seed]].append(run)
            found += [(copy, settings(copy[0].recipe, resources=True)) for copy in copies.values()]
    arms, used = [], Counter[str]()
    for members, own in found:
        label = _label(own, [other for _, other in found])
        used[label] += 1
        label += f" (copy {used[label]})" if used[label] > 1 else ""
        arms.append(Arm(label, sorted(members, key=lambda run: run.recipe.seed)))
    return arms


def common_labels(groups: Sequence[Sequence[Arm]]) -> list[list[str]]:
    """For groups of arms that each have their own data. Data settings count only if they differ within a group."""
    described = [[settings(arm.runs[0].recipe, resources=False) for arm in arms] for arms in groups]
    varied = {key for group in described for own in group for key in own if own[key] != group[0].get(key)}
    varied.discard("eval.every")
    for own in chain(*described):
        own.update({key: "" for key in own if key.startswith(("data.", "eval.")) and key not in varied})
    labels = [[_label(own, list(chain(*described))) for own in group] for group in described]
    # Arms that differ only in resources keep the labels that say so.
    return [
        own if len(set(own)) == len(own) else [arm.label for arm in arms]
        for own, arms in zip(labels, groups, strict=True)
    ]


def _split(runs: Sequence[Run], *, resources: bool) -> list[list[Run]]:
    alike = defaultdict(list)
    for run in runs:
        alike[frozenset(settings(run.recipe, resources=resources).items())].append(run)
    return list(alike.values())


def _label(own: dict[str, str], everyone: list[dict[str, str]]) -> str:
    def differs(key: str) -> bool:
        peers = everyone
        if key.startswith("method."):  # another method's options differ as a matter of course
            peers = [other for other in everyone if other["method.name"] == own["method.name"]]
        elif key.startswith(TRAINING):  # and these mean nothing to a baseline that trains nothing
            peers = [other for other in everyone if "0" not in (other["steps"], own["steps"])]
        if is_resource(key):  # only the arms that compare resources list them
            peers = [other for other in peers if key in other]
        return any(other.get(key) != own[key] for other in peers)

    # An ablation is named by what it changes, so the step-wise settings go unsaid where they are the default.
    defaults = [options().model_dump() for options in METHODS if options().name == own["method.name"]]
    unsaid = {(key, show(value)) for key, value in flatten({"method": dict(*defaults), "task": dict(Task())}).items()}
    said = [
        f"{key.removeprefix('method.')}={own[key]}" for key in own if differs(key) and (key, own[key]) not in unsaid
    ]
    return " ".join([own["method.name"], *said])


def find_baseline(arms: Sequence[Arm], name: str | None) -> Arm:
    """By its label, or a part of it that no other has. By default GRPO, or else the first."""
    if name is None:
        return next((arm for arm in arms if arm.runs[0].recipe.method.name == "grpo"), arms[0])
    matches = [arm for arm in arms if arm.label == name] or [arm for arm in arms if name in arm.label]
    if len(matches) != 1:
        raise InputError(f"the baseline {name!r} must pick one of {', '.join(repr(arm.label) for arm in arms)}")
    return matches[0]
