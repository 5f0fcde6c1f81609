"""Runs every study, and writes its picture and its figures."""

import json
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from flowbal.diagnostics import fitting, pictures, studies
from flowbal.diagnostics.studies import Study
from flowbal.errors import InputError, blaming


def diagnose(output_dir: str | Path = "runs/diagnostics", steps: int = 300, seeds: int = 3) -> dict[str, Study]:
    """Returns what it writes to `diagnostics.json`. `steps` and `seeds` are those of the trained policies."""
    if steps < 1 or seeds < 1:
        raise InputError(f"steps and seeds must be at least 1, not {steps} and {seeds}")
    folder = Path(output_dir)
    with blaming(f"cannot make the folder {folder}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
    report = {}
    for draw, study in (
        (pictures.shaping, studies.shaping()),
        (pictures.false_confidence, studies.false_confidence()),
        (pictures.guidance_map, studies.guidance_map()),
        (pictures.minimum_kl_path, studies.minimum_kl_path()),
        (pictures.contrast_risk, studies.contrast_risk()),
        (pictures.fixed_points, fitting.fixed_points(steps, seeds)),
    ):
        figure = Figure(figsize=(6, 4), layout="constrained")
        draw(figure, study)
        figure.savefig(folder / f"{draw.__name__}.png", dpi=90)
        report[draw.__name__] = study
    (folder / "diagnostics.json").write_text(json.dumps(report) + "\n")
    return report


def summarise(report: dict[str, Study]) -> str:
    path, risk = report["minimum_kl_path"], report["contrast_risk"]
    at = min(range(len(path["tau"])), key=lambda index: abs(path["tau"][index] - 1))
    lines = [
        "Success mass: " + ", ".join(f"{name} {mass:.3f}" for name, mass in report["shaping"]["success"].items()),
        f"KL at the mean energy of tau {path['tau'][at]:.3g}: "
        + ", ".join(f"{name} {kl[at]:.3f}" for name, kl in path["kl"].items()),
        f"Risk of all contrasts over one, in groups of {risk['group_size'][-1]}: "
        + ", ".join(f"{name} {ratios[-1]:.2%}" for name, ratios in risk["risk_ratio"].items()),
        "",
        f"{'Policy (mean over seeds)':<36}{'TV to target':>12}{'success':>9}{'alive':>7}{'Simpson':>9}",
    ]
    for name, policy in report["fixed_points"]["policies"].items():
        distance, success, alive, simpson = (
            fmean(policy[k]) for k in ("total_variation", "success", "alive", "simpson")
        )
        lines.append(f"{name:<36}{distance:>12.3f}{success:>9.3f}{alive:>7.1f}{simpson:>9.3f}")
    return "\n".join(lines)
