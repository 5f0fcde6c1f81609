"""Trains a grid of recipes and seeds, and reports on it or on existing runs."""

import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import flowbal
from flowbal.errors import InputError, RunError
from flowbal.evaluation.arms import find_baseline, form_arms, settings, show
from flowbal.evaluation.runs import Run, find_runs, is_run, read_run
from flowbal.recipe.loader import load_recipe
from flowbal.recipe.schema import Recipe
from flowbal.run.evaluate import parse_benchmark
from flowbal.storage import user_path
from flowbal.terminal import printable

if TYPE_CHECKING:
    from flowbal.evaluation.report import Report

log = logging.getLogger(__name__)
DEFAULT_OUTPUT = Path("runs/compare")
MAX_NAME_CHARS = 120


def compare(
    *targets: str | Path,
    vary: Mapping[str, Sequence[Any]] | None = None,
    seeds: Sequence[int] = (),
    overrides: Sequence[str] = (),
    output: str | Path | None = None,
    benchmarks: Sequence[str] = (),
    baseline: str | None = None,
    threshold: float | None = None,
) -> "Report":
    """`targets` are recipes to train, and folders with runs to report on. If runs fail, it raises after reporting."""
    if not targets:
        raise InputError("name a recipe, or a folder with runs")
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"the threshold is an accuracy from 0 to 1, not {threshold}")
    found = {Path(target): find_runs(Path(target)) for target in targets}
    recipes = [str(target) for target, runs in found.items() if not runs]
    if not recipes and (vary or seeds or overrides):
        raise InputError("--vary, --seeds and key=value need a recipe to train; existing runs are only reported on")
    if output is None:
        output = targets[0] if len(targets) == 1 and not recipes else DEFAULT_OUTPUT
    output = user_path(output)
    grid = [Run(Path(one.output_dir), one, {}) for one in plan_grid(recipes, vary or {}, seeds, overrides, output)]
    runs = {run.folder.resolve(): run for run in [*(read_run(one) for ones in found.values() for one in ones), *grid]}
    # Labels can change with what the folders turn out to hold, so the baseline is remembered by a folder.
    baseline_folder = find_baseline(form_arms(list(runs.values())), baseline).runs[0].folder

    from flowbal.evaluation.report import claim_folder, write_report  # matplotlib is slow, and errors should not be

    claim_folder(output / "report")
    for benchmark in benchmarks:
        parse_benchmark(benchmark)
    failures = _work(list(runs.values()), grid, benchmarks)
    arms = form_arms([read_run(run.folder) if is_run(run.folder) else run for run in runs.values()])
    chosen = next(arm for arm in arms if any(run.folder == baseline_folder for run in arm.runs))
    report = write_report(arms, chosen, output / "report", threshold)
    if failures:
        log.info("%s\n", report)
        kind = InputError if all(isinstance(error, InputError) for error in failures.values()) else RunError
        causes = [printable(f"{folder}: {error}") for folder, error in failures.items()]
        raise kind("\n  ".join([f"{len(failures)} of {len(runs)} runs failed:", *causes]))
    return report


def plan_grid(
    recipes: Sequence[str],
    vary: Mapping[str, Sequence[Any]],
    seeds: Sequence[int],
    overrides: Sequence[str],
    output: Path,
) -> list[Recipe]:
    """Every run's checked recipe. One seed's runs come first, so that a partial grid is already a comparison."""
    _check_axes(vary, seeds, overrides)
    cells = [(recipe, dict(zip(vary, values, strict=True))) for recipe in recipes for values in product(*vary.values())]
    seedings = [{"seed": seed} for seed in seeds] or [{}]
    grid, seen = [], dict[str, str]()
    for seeding, (name, (source, choices)) in product(seedings, zip(_names(cells), cells, strict=True)):
        changes = choices | {"output_dir": name} | seeding
        try:
            texts = [f"{key}={json.dumps(value, ensure_ascii=False, default=str)}" for key, value in changes.items()]
            recipe = load_recipe(source, [*overrides, *texts])
        except InputError as error:
            cause = "it holds no runs (folders with recipe.yaml and metrics.jsonl)" if Path(source).is_dir() else error
            where = " ".join([source, *(f"{key}={show(value)}" for key, value in choices.items())])
            raise InputError(f"{printable(where)}: {cause}") from None
        if (twin := seen.setdefault(repr((recipe.seed, settings(recipe, resources=True))), name)) != name:
            raise InputError(f"{twin} and {name} are the same recipe")
        recipe.output_dir = str(output / name / f"seed-{recipe.seed}")
        if recipe.wandb:
            recipe.wandb.group = recipe.wandb.group or f"{output.resolve().name}/{name}"
            recipe.wandb.name = f"{name}/seed-{recipe.seed}"
        grid.append(recipe)
    return grid


def _check_axes(vary: Mapping[str, Sequence[Any]], seeds: Sequence[int], overrides: Sequence[str]) -> None:
    fixed = {override.partition("=")[0].strip() for override in overrides}
    if "output_dir" in fixed | vary.keys():
        raise InputError("each run gets its own output_dir; name their parent with --output")
    if "seed" in vary or ("seed" in fixed and seeds):
        raise InputError("give the seeds with --seeds alone")
    for key, values in [*vary.items(), ("--seeds", list(seeds) or [0])]:
        if key in fixed:
            raise InputError(f"{key} is both varied and set")
        if isinstance(values, str) or not values or len(set(map(repr, values))) < len(values):
            raise InputError(f"{key} needs a list of different values, not {values!r}")


def _names(cells: list[tuple[str, dict[str, Any]]]) -> list[str]:
    """Folder names, such as `quickstart_grpo`, that stay the same when the grid gains values or seeds."""
    names = []
    for source, choices in cells:
        parts = [(Path(source).name if Path(source).is_absolute() else source).removesuffix(".yaml")]
        parts += [show(value) if key == "method.name" else f"{key}-{show(value)}" for key, value in choices.items()]
        names.append(re.sub(r"[^\w.-]+", "-", "_".join(parts), flags=re.ASCII).strip(".-"))
    counts = Counter(["", "report", *(name.lower() for name in names)])  # some file systems ignore case
    return [
        name
        if counts[name.lower()] == 1 and len(name) <= MAX_NAME_CHARS
        else f"{name[:MAX_NAME_CHARS]}_{hashlib.sha256(repr(cell).encode()).hexdigest()[:8]}"
        for name, cell in zip(names, cells, strict=True)
    ]


def _work(runs: list[Run], grid: list[Run], benchmarks: Sequence[str]) -> dict[Path, Exception]:
    failures: dict[Path, Exception] = {}
    for run in runs:
        try:
            if run in grid:
                log.info("Run %d of %d: %s", grid.index(run) + 1, len(grid), printable(str(run.folder)))
                flowbal.train(run.recipe)  # returns at once if the run is finished
                if not read_run(run.folder).finished:  # it was told to stop, which is meant for the whole grid
                    failures[run.folder] = RunError("stopped early; the same command resumes")
                    break
            if benchmarks and read_run(run.folder).finished:
                flowbal.evaluate(run.folder, benchmarks)
        except Exception as error:
            log.error("%s failed: %s", run.folder, error, exc_info=not isinstance(error, InputError | RunError))
            failures[run.folder] = error
    return failures
