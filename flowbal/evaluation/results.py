"""Kept evaluation responses: one JSON line for each problem and sampling seed, and the figures they give."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from math import comb
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from pydantic import TypeAdapter, ValidationError

from flowbal.errors import InputError
from flowbal.records import Problem
from flowbal.terminal import align

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Attempt:
    text: str
    correct: bool
    tokens: int
    finished: bool  # False if the length limit cut it off
    solution: str | None = None  # of a step-wise problem: the steps in their standard spelling, if they are right


@dataclass(frozen=True, slots=True)
class Result:
    problem_id: str
    problem: str
    answer: str
    seed: int
    attempts: list[Attempt]
    # For step-wise problems:
    environment: str = ""
    chance: float | None = None  # that one trajectory of a uniform policy is right
    prediction: str | None = None  # the label, where the problem asks for one
    seconds: float | None = None  # for each attempt

    @classmethod
    def of(cls, problem: Problem, seed: int, attempts: list[Attempt], prediction: str | None = None) -> "Result":
        return cls(problem.id, problem.problem, problem.answer, seed, attempts, problem.environment, None, prediction)

    def score(self, k: int) -> float:
        """A step-wise problem counts as solved if any attempt is right."""
        return self.pass_at(len(self.attempts) if self.environment else k)

    def pass_at(self, k: int) -> float:
        """The chance that k of the attempts, drawn without replacement, hold a correct one (Chen et al., 2021)."""
        wrong = sum(not attempt.correct for attempt in self.attempts)
        return 1 - comb(wrong, k) / comb(len(self.attempts), k)


@dataclass(frozen=True, slots=True)
class Spread:
    mean: float
    sd: float | None  # the sample standard deviation; None for a single value

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None)

    def percent(self) -> str:
        return f"{100 * self.mean:.2f}" + ("" if self.sd is None else f" ± {100 * self.sd:.2f}")


@dataclass(frozen=True, slots=True)
class Summary:
    problems: int
    seeds: int
    attempts: int  # for each problem and seed; the fewest, if they differ
    pass_at: dict[int, Spread]  # over seeds, for k = 1, 2, 4, ... and `attempts`
    mean_tokens: float
    truncated_share: float
    accuracy: Spread  # pass@1; of step-wise problems, the share with any right attempt
    steps: dict[str, float]  # the figures of step-wise problems, where they are defined


def append_result(path: str | Path, result: Result) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("a+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        if file.read(1) not in (b"", b"\n"):  # a killed writer's last line: drop it, unless it lacks only its end
            file.seek(0)
            *_, tail = file
            if _parse(tail) is None:
                file.truncate(file.tell() - len(tail))
            else:
                file.write(b"\n")
        file.write(json.dumps({"format": FORMAT, **asdict(result)}).encode() + b"\n")


def read_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The numbered objects of a JSON Lines file that may be missing, or may end in a torn line."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if (row := _parse(line)) is not None:
                yield number, row
            elif line.strip() and line.endswith(b"\n"):
                raise InputError(f"{path}, line {number}: not a JSON object")


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def read_results(path: str | Path) -> list[Result]:
    """If a problem and seed occur twice, the later line counts."""
    results, schema = {}, TypeAdapter(Result)
    for number, row in read_lines(Path(path)):
        where = f"{path}, line {number}"
        if row.get("format") != FORMAT:
            raise InputError(f"{where}: not an evaluation result of format {FORMAT}, as `flowbal eval` writes them")
        try:
            result = schema.validate_python(row)
        except ValidationError as error:
            detail = error.errors()[0]
            raise InputError(f"{where}: {'.'.join(map(str, detail['loc']))}: {detail['msg']}") from None
        if not result.attempts:
            raise InputError(f"{where}: no attempts")
        results[result.problem_id, result.seed] = result
    return list(results.values())


def over_seeds(results: Sequence[Result], k: int, measure: Callable[[Result, int], float] = Result.score) -> Spread:
    by_seed = defaultdict(list)
    for result in results:
        by_seed[result.seed].append(measure(result, k))
    return Spread.of([fmean(scores) for scores in by_seed.values()])


def summarize(results: Sequence[Result]) -> Summary:
    if not results:
        raise InputError("there are no evaluation results to summarize")
    n = min(len(result.attempts) for result in results)
    attempts = [attempt for result in results for attempt in result.attempts]
    return Summary(
        problems=len({result.problem_id for result in results}),
        seeds=len({result.seed for result in results}),
        attempts=n,
        pass_at={
            k: over_seeds(results, k, Result.pass_at) for k in sorted({2**i for i in range(n.bit_length())} | {n})
        },
        mean_tokens=fmean(attempt.tokens for attempt in attempts),
        truncated_share=fmean(not attempt.finished for attempt in attempts),
        accuracy=over_seeds(results, 1),
        steps=step_figures(results),
    )


def step_figures(results: Sequence[Result]) -> dict[str, float]:
    solutions = [
        {attempt.solution for attempt in result.attempts} - {None} for result in results if result.attempts[1:]
    ]
    chances = [1 - (1 - result.chance) ** len(result.attempts) for result in results if result.chance is not None]
    figures: dict[str, list[float]] = {
        "div": [len(found) for found in solutions if found],
        "prediction": [result.prediction == result.answer for result in results if result.prediction],
        "seconds_per_solution": [result.seconds for result in results if result.seconds is not None],
        "uniform_accuracy": chances if len(chances) == len(results) else [],
    }
    return {name: fmean(values) for name, values in figures.items() if values}


def format_summaries(summaries: Mapping[str, Summary]) -> str:
    """In percent, as mean ± standard deviation over the sampling seeds."""
    ks = sorted({k for summary in summaries.values() for k in summary.pass_at})
    others = list(dict.fromkeys(name for summary in summaries.values() for name in summary.steps))
    rows = [["set", "problems", "seeds", *(f"pass@{k}" for k in ks), "tokens", "truncated", *others]]
    for name, summary in summaries.items():
        passes = [summary.pass_at[k].percent() if k in summary.pass_at else "" for k in ks]
        lengths = [f"{summary.mean_tokens:,.0f}", f"{summary.truncated_share:.1%}"]
        rows.append([name, str(summary.problems), str(summary.seeds), *passes, *lengths])
        rows[-1] += [show_figure(other, summary.steps.get(other)) for other in others]
    return align(rows)


def show_figure(name: str, value: float | None) -> str:
    if value is None:
        return ""
    return {"div": f"{value:.2f}", "seconds_per_solution": f"{value:.3g}"}.get(name, f"{100 * value:.2f}")
