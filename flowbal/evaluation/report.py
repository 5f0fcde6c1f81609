"""Writes a comparison as Markdown, CSV, figures and one self-contained page."""

import base64
import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from flowbal.errors import InputError
from flowbal.evaluation.arms import Arm
from flowbal.evaluation.curves import default_threshold, draw, pen, threshold_row
from flowbal.evaluation.intervals import LEVEL, Interval
from flowbal.evaluation.results import read_lines
from flowbal.evaluation.runs import ACCURACY
from flowbal.evaluation.step_tables import CAPTION, step_tables
from flowbal.evaluation.table import Table, tabulate
from flowbal.storage import by_step
from flowbal.terminal import align, printable

MARKER = ".flowbal-report"
SAMPLES_PER_STEP = 4
MAX_SAMPLE_CHARS = 20_000
CHARTS = (  # title, metric, axis, against time
    ("Accuracy against steps", ACCURACY, "Accuracy", False),
    ("Accuracy against time", ACCURACY, "Accuracy", True),
    ("Training reward", "reward/mean", "Mean reward", False),
    ("Entropy", "policy/entropy", "Nats per token", False),
    ("Response length", "response/mean_tokens", "Mean tokens", False),
    ("Truncated responses", "response/truncated_share", "Share of responses", False),
)


@dataclass(frozen=True)
class Section:
    title: str
    caption: str
    rows: list[list[str]]  # the first is the header


@dataclass(frozen=True)
class Report:
    folder: Path
    table: Table
    sections: list[Section]

    def __str__(self) -> str:
        parts = [f"{printable(section.title)}\n{align(section.rows)}" for section in self.sections]
        notes = [f"Note: {printable(note)}" for note in self.table.notes]
        return "\n\n".join([*parts, "\n".join([*notes, f"Report: {printable(str(self.folder / 'index.html'))}"])])


def claim_folder(folder: Path) -> None:
    """A report replaces an earlier report, and nothing else."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / MARKER).exists() and any(folder.iterdir()):
            raise InputError(f"{folder} holds files that are not a flowbal report; choose another --output")
        (folder / MARKER).touch()
    except OSError as error:
        raise InputError(f"cannot write the report to {folder}: {error.strerror}") from None


def write_report(arms: Sequence[Arm], baseline: Arm, folder: Path, threshold: float | None = None) -> Report:
    claim_folder(folder)
    table = tabulate(arms, baseline)
    sections = _sections(table, arms, default_threshold(arms) if threshold is None else threshold)
    _write(folder / "report.md", _markdown(sections, table.notes))
    _write(folder / "index.html", _page(sections, table.notes, arms))
    _write_csvs(folder, table)
    for kind in ("png", "svg"):
        (folder / f"accuracy.{kind}").unlink(missing_ok=True)
        if image := draw(arms, ACCURACY, "Accuracy", legend=True, kind=kind):
            (folder / f"accuracy.{kind}").write_bytes(image)
    return Report(folder, table, sections)


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="replace")  # a model can emit half a surrogate pair


def _sections(table: Table, arms: Sequence[Arm], threshold: float | None) -> list[Section]:
    source = "the final benchmarks; @n is pass@n" if table.from_benchmarks else "the last evaluation in training"
    scores = [
        [row.label, str(len(row.seeds)), _steps(row.steps), *(one.percent() if one else "n/a" for one in row.scores)]
        for row in table.rows
    ]
    caption = f"From {source}. Mean ± standard deviation over training seeds, or over sampling seeds for a single run."
    sections = [Section(name, CAPTION, rows) for name, rows in step_tables(table.evaluated)]
    if len({frozenset(one.sets) for one in table.evaluated}) > 1 and sections:
        return sections  # the runs have different tasks, and one table of them all would be mostly empty
    sections.append(Section("Accuracy (%)", caption, [["Method", "Runs", "Step", *table.columns], *scores]))
    if differences := [[row.label, *map(_interval, row.differences)] for row in table.rows if row.differences]:
        caption = (
            f"In points, with a paired {LEVEL:.0%} interval over training seeds and problems, not corrected for "
            "multiple comparisons. Noise: the interval includes zero, so these runs cannot tell the two apart."
        )
        if any(one and not one.covers_seeds for row in table.rows for one in row.differences):
            caption += (
                " Where a side has one run, the interval covers the problems only. Needs seeds: these checkpoints "
                "differ, but another training seed may not."
            )
        sections.append(
            Section(f"Difference from {table.baseline}", caption, [["Method", *table.columns], *differences])
        )
    if threshold is not None:
        caption = "The first evaluation in training at or above that accuracy. Time leaves out evaluation and start-up."
        rows = [["Method", "Each run", "Median step", "Median time"], *(threshold_row(arm, threshold) for arm in arms)]
        sections.append(Section(f"Steps to {100 * threshold:g}% accuracy", caption, rows))
    return sections


def _steps(steps: list[int]) -> str:
    return ", ".join(map(str, steps)) or "n/a"


def _points(interval: Interval) -> list[float]:
    return [100 * (interval.difference + side * interval.margin) for side in (0, -1, 1)]


def _interval(interval: Interval | None) -> str:
    if interval is None:
        return "n/a"
    difference, low, high = _points(interval)
    return f"{difference:+z.2f} [{low:+z.2f}, {high:+z.2f}] {interval.verdict}"


def _markdown(sections: list[Section], notes: list[str]) -> str:
    def text(cell: str) -> str:
        # An underscore within a word and a bracket before a signed number are plain text already.
        special = r"[\\`*<>|&~$#!]|\[(?![+-]\d)|(?<=\])\(|:(?=//)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])"
        return re.sub(special, r"\\\g<0>", printable(cell))

    lines = ["# Comparison", "", *(f"- Note: {text(note)}" for note in notes)]
    for section in sections:
        header, *rows = [f"| {' | '.join(map(text, row))} |" for row in section.rows]
        rule = "|---|" + "--:|" * (len(section.rows[0]) - 1)
        lines += ["", f"## {text(section.title)}", "", header, rule, *rows, "", section.caption]
    return "\n".join(lines) + "\n"


def _write_csvs(folder: Path, table: Table) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, str):  # a spreadsheet would run text that starts like a formula
            return re.sub(r"^(?=\s*[=+@-])", "'", printable(value))
        return round(value, 4) if isinstance(value, float) else value

    header = [name for column in table.columns for name in (column, f"{column} sd")]
    scores: list[list[Any]] = [["method", "runs", "step", *header]]
    differences: list[list[Any]] = [["method", "baseline", "set", "difference", "low", "high", "verdict"]]
    for row in table.rows:
        shares = [share for one in row.scores for share in ((one.mean, one.sd) if one else (None, None))]
        scores.append([row.label, len(row.seeds), _steps(row.steps), *(share and 100 * share for share in shares)])
        for column, interval in zip(table.columns, row.differences, strict=False):
            if interval:
                differences.append([row.label, table.baseline, column, *_points(interval), interval.verdict])
    for name, rows in (("table.csv", scores), ("differences.csv", differences)):
        with (folder / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(map(cell, row) for row in rows)


def _page(sections: list[Section], notes: list[str], arms: Sequence[Arm]) -> str:
    images = {title: draw(arms, key, axis, by_time=by_time) for title, key, axis, by_time in CHARTS}
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    return environment.get_template("report.html").render(
        sections=sections,
        notes=notes,
        arms=arms,
        pens={arm.label: pen(index) for index, arm in enumerate(arms)},
        charts={title: base64.b64encode(image).decode() for title, image in images.items() if image},
        samples={arm.label: _samples(arm) for arm in arms},
        clip=_clip,
    )


def _samples(arm: Arm) -> dict[int, list[dict[str, Any]]]:
    """The first and last that one run kept. Arms with that seed saw the same prompts at the same step."""
    files = list(by_step(arm.counted[0].folder / "samples").items())
    return {
        step: [row for _, row in islice(read_lines(path), SAMPLES_PER_STEP)] for step, path in files[:1] + files[-1:]
    }


def _clip(value: Any) -> str:
    text, half = str(value), MAX_SAMPLE_CHARS // 2
    excess = len(text) - MAX_SAMPLE_CHARS
    return f"{text[:half]}\n[{excess:,} characters left out]\n{text[-half:]}" if excess > 0 else text
