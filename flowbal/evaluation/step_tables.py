"""Flow of Reasoning's tables: one for each environment, with a column for each set and the uniform policy as a row."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from flowbal.evaluation.arms import common_labels, form_arms
from flowbal.evaluation.results import Result, Spread, over_seeds, show_figure, step_figures
from flowbal.evaluation.runs import Run
from flowbal.evaluation.table import Evaluated

UNIFORM = "uniform policy, exact"
CAPTION = (
    "Percent of problems with a right solution among the samples; mean ± standard deviation over training seeds. "
    "In brackets, Div: distinct right solutions of a solved problem. Seconds are for one solution, with all of an "
    "evaluation's trajectories advancing together. The uniform policy gets as many samples as the other rows at most."
)

BySet = dict[str, list[list[Result]]]  # for each set, each run's results


def step_tables(evaluated: Sequence[Evaluated]) -> Iterator[tuple[str, list[list[str]]]]:
    """Each environment's name and rows."""
    environments: dict[str, dict[str, BySet]] = defaultdict(lambda: defaultdict(dict))
    for label, runs in _labelled(evaluated):
        for name, results in runs[0].sets.items():
            if environment := results[0].environment:
                environments[environment][label][name] = [one.sets[name] for one in runs]
    for environment, by_label in environments.items():
        yield environment.rpartition(":")[2], _rows(by_label)


def _rows(by_label: dict[str, BySet]) -> list[list[str]]:
    names = sorted({name for sets in by_label.values() for name in sets})
    predicts = any(runs[0][0].prediction for sets in by_label.values() for runs in sets.values())
    header, uniform = ["Method"], [UNIFORM]
    for name in names:
        header += [f"{name} prediction", f"{name} proof"] if predicts else [name]
        runs = [run for sets in by_label.values() for run in sets.get(name, [])]
        chance = _mean([max(runs, key=lambda run: len(run[0].attempts))], "uniform_accuracy")
        uniform += ["", chance] if predicts else [chance]
    rows = [[*header, f"seconds ({names[-1]})"]]
    for label, sets in by_label.items():
        figures = [cell for name in names for cell in _cells(sets.get(name, []), predicts)]
        rows.append([label, *figures, _mean(sets.get(names[-1], []), "seconds_per_solution")])
    return [*rows, [*uniform, ""]]


def _labelled(evaluated: Sequence[Evaluated]) -> Iterator[tuple[str, list[Evaluated]]]:
    """One model for each set makes one row, so a label leaves out what differs only from set to set."""
    by_task: dict[str, dict[frozenset[str], list[Run]]] = defaultdict(lambda: defaultdict(list))
    for one in evaluated:
        environments = sorted({results[0].environment for results in one.sets.values()})
        by_task[" ".join(environments)][frozenset(one.sets)].append(one.run)
    by_folder = {one.run.folder: one for one in evaluated}
    for by_sets in by_task.values():
        groups = [form_arms(runs) for runs in by_sets.values()]
        for arms, labels in zip(groups, common_labels(groups), strict=True):
            for arm, label in zip(arms, labels, strict=True):
                yield label, [by_folder[run.folder] for run in arm.runs]


def _cells(runs: list[list[Result]], predicts: bool) -> list[str]:
    if not runs:
        return ["n/a"] * (1 + predicts)
    accuracy, div = Spread.of([over_seeds(run, 1).mean for run in runs]).percent(), _mean(runs, "div")
    return [_mean(runs, "prediction"), accuracy] if predicts else [f"{accuracy} ({div})" if div else accuracy]


def _mean(runs: list[list[Result]], figure: str) -> str:
    values = [figures[figure] for figures in map(step_figures, runs) if figure in figures]
    return show_figure(figure, fmean(values) if values else None)
