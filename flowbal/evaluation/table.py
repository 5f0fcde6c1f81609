"""The figures of a comparison: each arm on each set, its difference from the baseline, and what to beware of."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from flowbal.evaluation.arms import Arm
from flowbal.evaluation.intervals import Interval, Scores, difference_interval
from flowbal.evaluation.results import Result, Spread, over_seeds, read_results
from flowbal.evaluation.runs import Run


@dataclass(frozen=True)
class Evaluated:
    run: Run
    step: int
    sets: dict[str, list[Result]]


@dataclass(frozen=True)
class Row:
    label: str
    seeds: list[int]
    steps: list[int]
    scores: list[Spread | None]  # by column; None if a run lacks the set
    differences: list[Interval | None]  # by column; empty for the baseline


@dataclass(frozen=True)
class Table:
    columns: list[str]  # the sets, then Avg if there are several
    rows: list[Row]
    baseline: str
    from_benchmarks: bool
    notes: list[str]
    evaluated: list[Evaluated]


def tabulate(arms: Sequence[Arm], baseline: Arm) -> Table:
    counted = [run for arm in arms for run in arm.counted]
    lacking = [run for run in counted if not run.evaluation("benchmarks")]
    # One table never mixes the two kinds of evaluation, whose sampling settings differ.
    from_benchmarks = len(lacking) < len(counted) and not any(
        run.finished and run.evaluation("eval") for run in lacking
    )
    kind = "benchmarks" if from_benchmarks else "eval"
    by_arm = {arm.label: [one for run in arm.counted if (one := _read(run, kind))] for arm in arms}
    everyone = [one for evaluated in by_arm.values() for one in evaluated]
    names = sorted({name for one in everyone for name in one.sets})
    ks = {name: _common_k(name, everyone) if from_benchmarks else 1 for name in names}
    columns = {name + (f"@{k}" if k > 1 else ""): {name: k} for name, k in ks.items()}
    parts = [*columns.values(), *([ks] if len(ks) > 1 else [])]
    rows = [
        Row(
            label,
            seeds=[one.run.recipe.seed for one in evaluated],
            steps=sorted({one.step for one in evaluated}),
            scores=[_score(evaluated, part) for part in parts],
            differences=[
                _difference(evaluated, by_arm[baseline.label], part) for part in parts if label != baseline.label
            ],
        )
        for label, evaluated in by_arm.items()
    ]
    notes = [*_run_notes(arms, kind), *_set_notes(everyone, list(ks))]
    if not from_benchmarks and len(lacking) < len(counted):
        notes.append(f"Benchmarks are not shown, because {_names(lacking)} had none.")
    return Table([*columns, "Avg"][: len(parts)], rows, baseline.label, from_benchmarks, notes, everyone)


def _common_k(name: str, everyone: list[Evaluated]) -> int:
    """The fewest attempts of any run, so that a column means the same in every row."""
    results = [result for one in everyone for result in one.sets.get(name, [])]
    return 1 if results[0].environment else min(len(result.attempts) for result in results)


def _read(run: Run, kind: str) -> Evaluated | None:
    if not (found := run.evaluation(kind)):
        return None
    step, folder = found
    sets = {}
    for path in folder.glob("*.jsonl"):
        if results := read_results(path):  # without their texts, which for a grid of long responses are gigabytes
            sets[path.stem] = [replace(one, attempts=[replace(a, text="") for a in one.attempts]) for one in results]
    return Evaluated(run, step, sets)


def _complete(evaluated: list[Evaluated], ks: dict[str, int]) -> bool:
    return bool(evaluated) and all(ks.keys() <= one.sets.keys() for one in evaluated)


def _by_problem(results: list[Result], k: int) -> dict[str, float]:
    """By the problem's text: ids are often row numbers, which two different files share."""
    scores = defaultdict(list)
    for result in results:
        scores[result.problem].append(result.score(k))
    return {problem: fmean(values) for problem, values in scores.items()}


def _score(evaluated: list[Evaluated], ks: dict[str, int]) -> Spread | None:
    if not _complete(evaluated, ks):
        return None
    means = [fmean(fmean(_by_problem(one.sets[name], k).values()) for name, k in ks.items()) for one in evaluated]
    if len(evaluated) == len(ks) == 1:  # as in the paper: over the sampling seeds of one checkpoint
        [(name, k)] = ks.items()
        return Spread(means[0], over_seeds(evaluated[0].sets[name], k).sd)
    return Spread.of(means)


def _difference(ours: list[Evaluated], theirs: list[Evaluated], ks: dict[str, int]) -> Interval | None:
    if not (_complete(ours, ks) and _complete(theirs, ks)):
        return None
    sets: list[tuple[Scores, Scores]] = []
    for name, k in ks.items():
        runs = [_by_problem(one.sets[name], k) for one in ours + theirs]
        shared = sorted(set(runs[0]).intersection(*runs))
        if len(shared) < 2:
            return None
        scores = np.array([[run[problem] for problem in shared] for run in runs])
        sets.append((scores[: len(ours)], scores[len(ours) :]))
    same_seeds = [one.run.recipe.seed for one in ours] == [one.run.recipe.seed for one in theirs]
    return difference_interval(sets, same_seeds=same_seeds)


def _run_notes(arms: Sequence[Arm], kind: str) -> Iterator[str]:
    for arm in arms:
        for run in arm.runs:
            if not run.finished:
                fate = "" if run in arm.counted else ", and is left out"
                yield f"{run.folder} is unfinished (step {run.last_step} of {run.recipe.steps}){fate}."
            if run in arm.counted and not run.evaluation(kind):
                yield f"{run.folder} has no results in {kind}/, so the table leaves it out."


def _set_notes(everyone: list[Evaluated], names: list[str]) -> Iterator[str]:
    if len(steps := sorted({one.step for one in everyone if one.run.recipe.steps})) > 1:
        yield f"The runs were evaluated at different steps: {', '.join(map(str, steps))}."
    for name in names:
        # A step-wise task has a model for each set, as a matter of course.
        stepwise = any(one.sets[name][0].environment for one in everyone if name in one.sets)
        if not stepwise and (missing := [one.run for one in everyone if name not in one.sets]):
            yield f"{name} was not evaluated for {_names(missing)}."
        sets = [one.sets[name] for one in everyone if name in one.sets]
        problems = [{result.problem for result in results} for results in sets]
        if (shared := len(set.intersection(*problems))) < (total := len(set.union(*problems))):
            yield (
                f"{name}: the runs were evaluated on different problems ({shared} of {total} are common to all). "
                "Scores are over each run's own problems, and differences over those that both sides share."
            )
        elif not stepwise and len({sum(len(result.attempts) for result in results) for results in sets}) > 1:
            yield f"{name}: the runs have different numbers of responses; an evaluation may be unfinished."


def _names(runs: list[Run]) -> str:
    return ", ".join(str(run.folder) for run in runs)
