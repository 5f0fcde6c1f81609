"""One picture for each study. Figures are made without pyplot, so no display is needed."""

import numpy as np
from matplotlib.figure import Figure

from flowbal.diagnostics.studies import Study


def shaping(figure: Figure, study: Study) -> None:
    axes = figure.subplots()
    bars = axes.bar(list(study["success"]), list(study["success"].values()), color=["gray", "C0", "C1", "C2"])
    axes.bar_label(bars, fmt="%.3f")
    axes.set(title="Success mass of the target", ylabel="success mass", ylim=(0, 1.05))


def false_confidence(figure: Figure, study: Study) -> None:
    axes = figure.subplots()
    for name, success in study["success"].items():
        axes.plot(study["failure_gain"], success, label=name)
    axes.axvline(0, color="gray", linewidth=0.5)
    axes.set(title="A teacher that is confident in a failure", xlabel="gain G of the failure", ylabel="success mass")
    axes.legend()


def guidance_map(figure: Figure, study: Study) -> None:
    figure.set_size_inches(11, 5.5)
    titles = {"success_gain": "success over reward only", "simpson": "Simpson of successes", "kl": "KL to reference"}
    grid = figure.subplots(len(study["maps"]), len(titles), sharex=True, sharey=True)
    for column, (key, title) in zip(grid.T, titles.items(), strict=True):
        values = np.array([maps[key] for maps in study["maps"].values()])
        low, high, colours = values.min(), values.max(), "viridis"
        if key == "success_gain":
            low, high, colours = -np.abs(values).max(), np.abs(values).max(), "RdBu"
        for axes, name, layer in zip(column, study["maps"], values, strict=True):
            mesh = axes.pcolormesh(study["reliability"], study["beta_g"], layer, vmin=low, vmax=high, cmap=colours)
            axes.set(title=f"{name}: {title}", xlabel="reliability", ylabel="strength beta_g")
            axes.label_outer()
        figure.colorbar(mesh, ax=column)


def minimum_kl_path(figure: Figure, study: Study) -> None:
    axes = figure.subplots()
    axes.plot(study["mean_energy"], study["kl"]["target"], label="target, as tau falls")
    axes.plot(study["mean_energy"], study["kl"]["mixture"], label="mixture of reference and best response")
    axes.set(title="The cost of a mean energy", xlabel="mean energy", ylabel="KL to reference (nats)")
    axes.legend()


def contrast_risk(figure: Figure, study: Study) -> None:
    axes, sizes = figure.subplots(), study["group_size"]
    axes.loglog(sizes, study["risk_ratio"]["exact"], label="exact")
    axes.loglog(sizes, study["risk_ratio"]["simulated"], "o", label="simulated")
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_xticks([], minor=True)
    axes.set(title="All contrasts against one", xlabel="responses in a group", ylabel="ratio of mean squared errors")
    axes.legend()


def fixed_points(figure: Figure, study: Study) -> None:
    figure.set_size_inches(11, 4)
    axes, correct = figure.subplots(), np.array(study["rewards"]) > 0
    labels = [*np.array(study["responses"])[correct], "all failures"]
    width = 0.85 / len(study["policies"])
    for place, (name, policy) in enumerate(study["policies"].items()):
        runs = np.array(policy["distribution"])
        runs = np.column_stack([runs[:, correct], runs[:, ~correct].sum(axis=1)])
        middle, places = np.median(runs, axis=0), np.arange(len(labels)) + (place + 0.5) * width - 0.425
        axes.bar(places, middle, width, yerr=[middle - runs.min(axis=0), runs.max(axis=0) - middle], label=name)
    axes.set_xticks(range(len(labels)), labels)
    axes.set(title="Where training ends (median and range over seeds)", ylabel="probability")
    figure.legend(loc="outside right upper")
