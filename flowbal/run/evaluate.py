"""`flowbal eval`: samples a run, a checkpoint or any model on benchmarks, with the same workers as training."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from flowbal.errors import InputError
from flowbal.evaluation.results import Summary, read_results, summarize
from flowbal.evaluation.runner import EvalSet, start_evaluation
from flowbal.model.files import ModelFiles, find_model
from flowbal.recipe.data import Source
from flowbal.recipe.loader import load_recipe
from flowbal.recipe.schema import Recipe
from flowbal.records import Limits
from flowbal.run.folder import holds_files, locked
from flowbal.run.inputs import first_prompts, make_eval_set, read_eval_sets
from flowbal.run.target import Target, find_target
from flowbal.run.watch import Watch
from flowbal.storage import write_whole
from flowbal.tasks.benchmarks import BENCHMARKS, find_benchmark
from flowbal.tasks.data import ProblemSet, check_source
from flowbal.tasks.grading.pool import GraderPool
from flowbal.tasks.prompts import Prompter
from flowbal.tasks.stream import fingerprint

PAPER_PROTOCOL = ("eval.temperature=0.6", "eval.top_p=0.95", "eval.top_k=20", "eval.max_response_tokens=null")
PAPER_RESPONSE_TOKENS = 38912
PAPER_SEEDS = (0, 1, 2, 3, 4)
FORMAT = 1


def evaluate(
    target: str | Path,
    benchmarks: Sequence[str] = (),
    *,
    seeds: Sequence[int] = PAPER_SEEDS,
    samples: int | None = None,
    output: str | Path | None = None,
    overrides: Sequence[str] = (),
) -> dict[str, Summary]:
    """`benchmarks` are names, files or `name=file`; by default a run's own evaluation sets.

    Named benchmarks are sampled as in the paper, and other sets as the recipe says. `overrides` change either.
    """
    if not seeds or (samples is not None and samples < 1):
        raise InputError("an evaluation needs at least one seed and one sample")
    found, seeds = find_target(str(target)), list(dict.fromkeys(seeds))
    recipe, folder = load_recipe(found.recipe, overrides), Path(output or found.results).resolve()
    sources = [parse_benchmark(benchmark) for benchmark in benchmarks] or recipe.eval.data
    if not sources:
        raise InputError(f"name what to evaluate on: a file, or any of {', '.join(BENCHMARKS)}")
    if holds_files(folder) and not (folder / "settings.json").is_file():
        raise InputError(f"{folder} holds files and is not an evaluation's folder; choose another --output")

    with GraderPool(recipe.reward, recipe.grading) as graders:
        sets, base = read_eval_sets(sources, recipe.reward), find_model(recipe.model.name)
        prompter = Prompter(base, recipe.model.thinking)
        evals = [_prepare(problems, recipe, overrides, samples, prompter, base) for problems in sets]
        with locked(folder, "--output"):
            _keep_settings(folder / "settings.json", recipe, evals, found.fingerprint(base))
            if any(own.missing(folder, seeds) for own in evals):
                _sample(recipe, found, base, evals, seeds, folder, graders)
    return {own.name: summarize([r for r in read_results(own.path(folder)) if r.seed in seeds]) for own in evals}


def parse_benchmark(text: str) -> Source:
    name, _, file = text.partition("=")
    source = Source(source=file, name=name) if file and not Path(text).exists() else Source(source=text)
    check_source(source, "benchmark")
    return source


def _prepare(
    problems: ProblemSet,
    recipe: Recipe,
    overrides: Sequence[str],
    samples: int | None,
    prompter: Prompter,
    files: ModelFiles,
) -> EvalSet:
    tokens = recipe.rollout.max_response_tokens
    if benchmark := find_benchmark(problems.name):
        protocol = [*PAPER_PROTOCOL, f"eval.responses_per_prompt={benchmark.samples}"]
        recipe, tokens = load_recipe(recipe, [*protocol, *overrides]), PAPER_RESPONSE_TOKENS
    room = files.shape.positions - max(map(len, first_prompts(problems, recipe, prompter)))
    attempts = samples or recipe.eval.responses_per_prompt
    return make_eval_set(problems, prompter, files, recipe, attempts, max(1, min(tokens, room)))


def _keep_settings(path: Path, recipe: Recipe, evals: list[EvalSet], weights: str) -> None:
    """Kept responses may only be continued by more of their kind."""
    kept = json.loads(path.read_bytes())["sets"] if path.is_file() else {}
    for own in evals:
        settings = asdict(own.sampling) | {
            "samples": own.attempts,
            "thinking": recipe.model.thinking,
            "reward": recipe.reward,
            "weights": weights,
            "problems": fingerprint(own.problems),
        }
        del settings["stop_ids"]
        if own.walking:
            settings |= {"method": recipe.method.model_dump(), "task": recipe.task.model_dump()}
        changed = [key for key, value in settings.items() if kept.get(own.name, settings).get(key) != value]
        if changed and own.path(path.parent).exists():
            raise InputError(
                f"{own.path(path.parent)} was sampled with other {', '.join(changed)}; choose another --output"
            )
        kept[own.name] = settings
    write_whole(path, json.dumps({"format": FORMAT, "sets": kept}, indent=1))


def _sample(
    recipe: Recipe,
    target: Target,
    base: ModelFiles,
    evals: list[EvalSet],
    seeds: Sequence[int],
    folder: Path,
    graders: GraderPool,
) -> None:
    from tqdm import tqdm

    from flowbal.run.cluster import connect
    from flowbal.run.fleet import Fleet

    async def attempt() -> None:
        await graders.ready()
        limits = Limits(0, 0, 0, sampler_tokens=max(own.longest for own in evals))
        fleet = Fleet(recipe, files, limits, connection, watch, learners=0)
        fleet.adapter = adapter
        async with fleet.started(folder / "logs"):
            started = [future for own in evals for future in start_evaluation(own, seeds, folder, fleet.pool, graders)]
            with tqdm(total=len(started), unit="problem", disable=None) as bar:
                async for results in fleet.finished(started):
                    bar.update(len(results))
                    watch.progress(watch.furthest + 1)

    watch = Watch(recipe.cluster.max_restarts)
    with target.weights(base, folder) as (files, adapter), connect(recipe) as connection:
        watch.supervise(attempt)
