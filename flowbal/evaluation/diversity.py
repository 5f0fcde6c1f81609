"""How many solution strategies a model uses, as labelled by a judge model over kept evaluation responses."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from flowbal.errors import InputError, RunError
from flowbal.evaluation.judge import Judge, NoVerdict
from flowbal.evaluation.results import Result, read_results
from flowbal.evaluation.runs import is_run, read_run
from flowbal.evaluation.strategies import cluster, describe
from flowbal.storage import user_path
from flowbal.terminal import align, printable


@dataclass(frozen=True)
class Mix:
    """How one problem's responses spread over strategies, or the mean of that over problems."""

    simpson: float
    clusters: float
    largest_share: float
    entropy: float  # over its maximum, ln n

    @classmethod
    def of(cls, strategies: Sequence[str]) -> "Mix":
        n, sizes = len(strategies), Counter(strategies).values()
        entropy = sum(size / n * math.log(n / size) for size in sizes) / math.log(n)
        # One division of integers, so that equal diversities are equal floats and count as ties.
        return cls(1 - sum(size**2 for size in sizes) / n**2, len(sizes), max(sizes) / n, entropy)


@dataclass(frozen=True)
class Labelled:
    problem_id: str
    problem: str
    strategies: list[str | None]  # by attempt; None if it is invalid
    correct: list[bool]


@dataclass(frozen=True)
class Figures:
    mean: Mix | None
    covered: int  # problems with two or more valid responses of this kind
    wins_ties_losses: tuple[int, int, int] | None  # in Simpson diversity against the first target, where both cover


@dataclass(frozen=True)
class Judged:
    file: str
    correct: Figures
    all: Figures
    problems: list[Labelled]
    unjudged: dict[str, str]  # why, by problem id


@dataclass(frozen=True)
class Diversity:
    labelled_by_model: str
    targets: list[Judged]

    def __str__(self) -> str:
        parts = [f"Strategy diversity, model-labelled by {printable(self.labelled_by_model)}"]
        for kind in ("correct", "all"):
            rows = [[f"{kind} responses", "Simpson", "clusters", "largest", "entropy", "coverage", "wins/ties/losses"]]
            for target in self.targets:
                figures: Figures = getattr(target, kind)
                mean = [f"{value:.4f}" for value in astuple(figures.mean)] if figures.mean else ["n/a"] * 4
                coverage = f"{figures.covered}/{len(target.problems) + len(target.unjudged)}"
                rows.append([target.file, *mean, coverage, "/".join(map(str, figures.wins_ties_losses or ()))])
            parts.append(align(rows if len(self.targets) > 1 else [row[:-1] for row in rows]))
        shapes = {(len(one.problems[0].correct), frozenset(p.problem for p in one.problems)) for one in self.targets}
        if len(shapes) > 1:
            parts.append("Note: the targets differ in their problems or in their number of responses.")
        for target in self.targets:
            parts += [printable(f"Not judged: {target.file}, {name}: {why}") for name, why in target.unjudged.items()]
        return "\n\n".join(parts)


def diversity(
    *targets: str | Path,
    endpoint: str,
    model: str,
    benchmark: str | None = None,
    seed: int | None = None,
    temperature: float = 0.0,
    concurrency: int = 8,
    cache: str | Path | None = None,
) -> Diversity:
    """`targets` are runs, evaluation folders or result files. Their problems and responses are sent to `endpoint`."""
    if not targets or not 1 <= concurrency <= 1024:
        raise InputError("diversity needs a run or a result file, and a concurrency from 1 to 1024")
    loaded = [_load(user_path(target), benchmark, seed) for target in targets]
    results = [result for _, some in loaded for result in some]
    with closing(Judge(endpoint, model, temperature, cache)) as judge:
        responses = [(result.problem, attempt.text) for result in results for attempt in result.attempts]
        summaries = _ask_all("summaries", describe, judge, responses, concurrency)

        def question(result: Result) -> tuple[str, frozenset[str]] | NoVerdict:
            # Without one response a problem's shares would be skewed, most likely against the long responses.
            own = [summaries[result.problem, attempt.text] for attempt in result.attempts]
            return next(
                (one for one in own if isinstance(one, NoVerdict)), (result.problem, frozenset(filter(None, own)))
            )

        questions = [one for one in map(question, results) if isinstance(one, tuple)]
        clusters = _ask_all("clusters", cluster, judge, questions, concurrency)

    judged: list[Judged] = []
    for file, some in loaded:
        problems, unjudged = [], {}
        for result in some:
            asked = question(result)
            names = asked if isinstance(asked, NoVerdict) else clusters[asked]
            if isinstance(names, NoVerdict):
                unjudged[result.problem_id] = str(names)
                continue
            strategies = [names.get(summaries[result.problem, attempt.text]) for attempt in result.attempts]
            problems.append(
                Labelled(result.problem_id, result.problem, strategies, [a.correct for a in result.attempts])
            )
        if not problems:
            raise RunError(f"no problem of {printable(str(file))} could be judged: {next(iter(unjudged.values()))}")
        first = judged[0].problems if judged else None
        correct, every = (_figures(problems, first, only_correct) for only_correct in (True, False))
        judged.append(Judged(str(file), correct, every, problems, unjudged))
    return Diversity(model, judged)


def _load(target: Path, benchmark: str | None, seed: int | None) -> tuple[Path, list[Result]]:
    if not target.exists():
        raise InputError(f"{target}: no such run, folder or file")
    choices = [[target]]
    if target.is_dir():
        folders = [target]
        if is_run(target):
            folders = [found[1] for found in map(read_run(target).evaluation, ("benchmarks", "eval")) if found]
        choices = [[path for path in sorted(one.glob("*.jsonl")) if benchmark in (None, path.stem)] for one in folders]
    usable: dict[Path, list[Result]] = {}
    for files in choices:
        sets = {path: read_results(path) for path in files}
        if usable := {path: some for path, some in sets.items() if any(len(one.attempts) > 1 for one in some)}:
            break
    if not usable:
        raise InputError(
            f"{target}: no results{f' for {benchmark}' if benchmark else ''} with several responses a problem"
        )
    if len(usable) > 1:
        raise InputError(f"{target}: choose a --benchmark from {', '.join(repr(path.stem) for path in usable)}")
    file, results = usable.popitem()
    seeds = sorted({result.seed for result in results})
    if seed is not None and seed not in seeds:
        raise InputError(f"{file}: no sampling seed {seed}, only {', '.join(map(str, seeds))}")
    return file, [result for result in results if result.seed == (seeds[0] if seed is None else seed)]


def _ask_all(
    name: str, ask: Callable[..., Any], judge: Judge, questions: Iterable[Any], concurrency: int
) -> dict[Any, Any]:
    """The reply, or the NoVerdict, for each distinct question."""
    pool, replies = ThreadPoolExecutor(concurrency), dict[Any, Any]()
    try:
        futures = {pool.submit(ask, judge, *question): question for question in dict.fromkeys(questions)}
        for future in tqdm(as_completed(futures), desc=name, total=len(futures), disable=None):
            error = future.exception()
            replies[futures[future]] = error if isinstance(error, NoVerdict) else future.result()
    finally:
        pool.shutdown(cancel_futures=True)  # after a fault, send nothing more
    return replies


def _mixes(problems: list[Labelled], only_correct: bool) -> dict[str, Mix]:
    mixes = {}
    for one in problems:
        kept = [
            name
            for name, right in zip(one.strategies, one.correct, strict=True)
            if name and (right or not only_correct)
        ]
        if len(kept) > 1:
            mixes[one.problem] = Mix.of(kept)
    return mixes


def _figures(problems: list[Labelled], first: list[Labelled] | None, only_correct: bool) -> Figures:
    ours, theirs = _mixes(problems, only_correct), _mixes(first or [], only_correct)
    mean = Mix(*map(fmean, zip(*map(astuple, ours.values()), strict=True))) if ours else None
    gaps = [ours[problem].simpson - theirs[problem].simpson for problem in ours.keys() & theirs.keys()]
    record = (sum(gap > 0 for gap in gaps), gaps.count(0), sum(gap < 0 for gap in gaps))
    return Figures(mean, len(ours), record if first else None)
