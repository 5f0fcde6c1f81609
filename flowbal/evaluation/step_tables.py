"""Flow of Reasoning's tables: one for each environment, with a column for each set and the uniform policy as a row."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from flowbal.evaluation.arms import Arm, form_arms
from flowbal.evaluation.results import Result, Spread, over_seeds, show_figure, step_figures
from flowbal.evaluation.runs import Run
from flowbal.evaluation.table import Evaluated

UNIFORM = "uniform policy, exact"
CAPTION = (
    "Percent of problems with a right solution among the samples; mean ± standard deviation over training seeds. "
    "In brackets, Div: distinct right solutions of a solved problem. Seconds are for one solution, with all of an "
    "evaluation's trajectories advancing together. The uniform policy gets as many samples as the other rows at most."
)


def step_tables(evaluated: Sequence[Evaluated]) -> Iterator[tuple[str, list[list[str]]]]:
    """Each environment's name and rows."""
    cells: dict[str, dict[str, dict[str, list[list[Result]]]]] = defaultdict(lambda: defaultdict(dict))
    for arm, runs in _labelled(evaluated):
        for name in runs[0].sets:
            if environment := runs[0].sets[name][0].environment:
                cells[environment][arm.label][name] = [one.sets[name] for one in runs if name in one.sets]
    for environment, by_label in cells.items():
        names = sorted({name for sets in by_label.values() for name in sets})
        by_name = {name: [run for sets in by_label.values() for run in sets.get(name, [])] for name in names}
        predicts = any(run[0].prediction for runs in by_name.values() for run in runs)
        parts = (" prediction", " proof") if predicts else ("",)
        rows = [["Method", *(name + part for name in names for part in parts), f"seconds ({names[-1]})"]]
        for label, sets in by_label.items():
            figures = [cell for name in names for cell in _cells(sets.get(name, []), predicts)]
            rows.append([label, *figures, _mean(sets.get(names[-1], []), "seconds_per_solution")])
        fullest = [max(runs, key=lambda run: len(run[0].attempts)) for runs in by_name.values()]
        chances = [cell for run in fullest for cell in ["", _mean([run], "uniform_accuracy")][-len(parts) :]]
        yield environment.rpartition(":")[2], [*rows, [UNIFORM, *chances, ""]]


def _labelled(evaluated: Sequence[Evaluated]) -> Iterator[tuple[Arm, list[Evaluated]]]:
    """Runs are told apart only from those with the same sets, so that one model for each set makes one row."""
    by_sets: dict[frozenset[str], list[Run]] = defaultdict(list)
    for one in evaluated:
        by_sets[frozenset(one.sets)].append(one.run)
    by_folder = {one.run.folder: one for one in evaluated}
    for runs in by_sets.values():
        yield from ((arm, [by_folder[run.folder] for run in arm.runs]) for arm in form_arms(runs))


def _cells(runs: list[list[Result]], predicts: bool) -> list[str]:
    if not runs:
        return ["n/a"] * (1 + predicts)
    accuracy, div = Spread.of([over_seeds(run, 1).mean for run in runs]).percent(), _mean(runs, "div")
    return [_mean(runs, "prediction"), accuracy] if predicts else [f"{accuracy} ({div})" if div else accuracy]


def _mean(runs: list[list[Result]], figure: str) -> str:
    values = [figures[figure] for figures in map(step_figures, runs) if figure in figures]
    return show_figure(figure, fmean(values) if values else None)
