"""How the arms of a comparison developed during training."""

import io
import math
import textwrap
from collections.abc import Sequence
from statistics import fmean, median_high
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from flowbal.evaluation.arms import Arm
from flowbal.evaluation.runs import ACCURACY
from flowbal.terminal import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart. Further arms reuse them with other dashes.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
DASHES = ("solid", "dashed", "dotted")
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a label may hold dollar signs
    "text.usetex": False,
    "svg.hashsalt": "flowbal",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
}


def pen(index: int) -> tuple[str, str]:
    return COLORS[index % len(COLORS)], DASHES[index // len(COLORS) % len(DASHES)]


def curve(arm: Arm, key: str) -> dict[int, list[float]]:
    """Each run's value, at the steps that all have; elsewhere the mean would jump when a run drops out."""
    runs = [series for run in arm.counted if (series := run.series(key))]
    return {step: [run[step] for run in runs] for step in (runs[0] if runs else ()) if all(step in run for run in runs)}


def default_threshold(arms: Sequence[Arm]) -> float | None:
    """Halfway from the arms' first accuracy to their best, on average."""
    means = [[fmean(values) for values in points.values()] for arm in arms if (points := curve(arm, ACCURACY))]
    return round((fmean(mean[0] for mean in means) + fmean(map(max, means))) / 2, 3) if means else None


def threshold_row(arm: Arm, threshold: float) -> list[str]:
    """Each run's first evaluated step at or above the threshold, then the median step and time."""
    if not (runs := [run for run in arm.counted if run.series(ACCURACY)]):
        return [arm.label, "n/a", "n/a", "n/a"]
    steps = [
        next((step for step, accuracy in run.series(ACCURACY).items() if accuracy >= threshold - 1e-12), None)
        for run in runs
    ]
    # Leaving out the runs that never got there would flatter the arm, so they count as infinitely slow.
    step = median_high(math.inf if step is None else step for step in steps)
    seconds = median_high(
        math.inf if step is None else run.seconds_until(step) for run, step in zip(runs, steps, strict=True)
    )
    each = ", ".join("never" if step is None else str(step) for step in steps)
    if step == math.inf:
        return [arm.label, each, "never", "never"]
    unit, size = _time_unit(seconds)
    return [arm.label, each, str(step), f"{seconds / size:.1f} {unit}"]


def _time_unit(seconds: float) -> tuple[str, int]:
    return ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)


def draw(
    arms: Sequence[Arm], key: str, name: str, *, by_time: bool = False, legend: bool = False, kind: str = "svg"
) -> bytes | None:
    """Each arm's mean, in a band from its lowest run to its highest. None if no run has the metric."""
    curves = [curve(arm, key) for arm in arms]
    if not any(curves):
        return None
    unit, size = _time_unit(max(run.seconds_until(run.last_step) for arm in arms for run in arm.counted))
    with rc_context(STYLE):
        figure = Figure(figsize=(5.6, 3.4))
        axes, lines, labels = figure.subplots(), [], []
        for index, (arm, points) in enumerate(zip(arms, curves, strict=True)):
            (color, dash), values = pen(index), points.values()
            x = [fmean(run.seconds_until(step) for run in arm.counted) / size if by_time else step for step in points]
            marker = "o" if len(x) < 16 else ""
            lines += axes.plot(x, list(map(fmean, values)), color=color, linestyle=dash, marker=marker, markersize=3.5)
            labels.append(textwrap.fill(printable(arm.label), 40))
            axes.fill_between(x, list(map(min, values)), list(map(max, values)), color=color, alpha=0.13, linewidth=0)
        axes.set(xlabel=f"Training time ({unit})" if by_time else "Step", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=not by_time, steps=[1, 2, 5, 10]))
        if key.endswith(("accuracy", "share")):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if legend:
            axes.legend(lines, labels, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        else:
            figure.set_layout_engine("constrained")  # equal sizes, for the page's grid
        image = io.BytesIO()
        figure.savefig(image, format=kind, dpi=200, bbox_inches="tight" if legend else None, metadata={"Date": None})
    return image.getvalue()
