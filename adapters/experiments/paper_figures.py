"""The paper's experiments as figures and tables."""

import csv
from collections.abc import Sequence
from typing import TextIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from armful.adapters.experiments.formatting import TextTable
from armful.adapters.experiments.intervals import compute_margin
from armful.adapters.experiments.paper import (
    AUTO_1,
    AUTO_2,
    EXP3,
    FEEDBACK_COST,
    ROCF,
    ROW_2,
    ROW_3,
    TRACE_TITLES,
    Experiment,
    Point,
    Regrets,
)
from armful.adapters.experiments.plots import COLORS, NotebookFigure

# Exp3 and ROCF are one policy in Figure 4, so their markers are unfilled.
_MARKERS = {EXP3: "s", ROCF: "x", ROW_2: "^", ROW_3: "v", AUTO_1: "D", AUTO_2: "o"}
_COLORS = dict(zip(_MARKERS, COLORS, strict=False))


def format_caption(experiment: Experiment) -> str:
    point = experiment.points[0]
    fixed = f"{point.steps:,} steps" if experiment.axis == "arms" else f"{point.arms} arms"
    return (
        f"Figure {experiment.figure}: {fixed}, switch cost {point.switch_cost:g}, "
        f"feedback cost {FEEDBACK_COST:g}"
    )


def draw_experiment(experiment: Experiment, regrets: Regrets) -> Figure:
    panels = _group_panels(experiment)
    side = 1 if len(panels) == 1 else 2
    figure = NotebookFigure((9, 2 + 2.4 * side), layout="constrained")
    all_axes = figure.subplots(side, side, squeeze=False).flat
    for axes, (title, points) in zip(all_axes, panels.items(), strict=True):
        _draw_panel(axes, experiment.axis, points, regrets)
        axes.set_title(title, fontsize=11)
    figure.suptitle(format_caption(experiment))
    lines, names = figure.axes[0].get_legend_handles_labels()
    figure.legend(lines, names, loc="outside lower center", ncols=len(names), frameon=False)
    return figure


def _draw_panel(axes: Axes, axis: str, points: Sequence[Point], regrets: Regrets) -> None:
    positions = [getattr(point, axis) for point in points]
    samples = np.stack([regrets[point] for point in points], axis=-1)
    for column, setting in enumerate(points[0].policies):
        mean, band = samples[:, column].mean(axis=0), compute_margin(samples[:, column])
        color = _COLORS[setting]
        axes.plot(
            positions,
            mean,
            color=color,
            marker=_MARKERS[setting],
            fillstyle="none",
            linestyle="--" if setting.policy == "auto" else "-",
            label=str(setting),
        )
        if band is not None:
            axes.fill_between(positions, mean - band, mean + band, color=color, alpha=0.15, lw=0)
    axes.set(xscale="log", xlabel=axis, ylabel="regret")
    means = samples.mean(axis=0)
    if -means.min() > 2 * means.max() > 0:
        # One policy that beats every fixed arm by far must not flatten the others.
        linear_limit = 10 ** np.floor(np.log10(means.max()))
        axes.set_yscale("symlog", linthresh=linear_limit)
        axes.autoscale(axis="y")
        axes.set_ylabel(f"regret (log scale past {linear_limit:,.0f})")
    if axis == "arms":
        axes.set_xticks(positions, map(str, positions))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.axhline(0, color="black", linestyle=":", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e8e8e8")


def build_final_regret_table(experiment: Experiment, regrets: Regrets) -> TextTable:
    """Return the mean regret at the last point of each panel."""
    header = ["trace", experiment.axis, *map(str, experiment.points[0].policies)]
    rows = []
    for title, (*_, last) in _group_panels(experiment).items():
        figures = [getattr(last, experiment.axis), *regrets[last].mean(axis=0)]
        rows.append([title, *(f"{figure:z,.0f}" for figure in figures)])
    return TextTable(header, rows)


def write_regrets_csv(experiments: Sequence[Experiment], regrets: Regrets, file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(
        ["figure", "trace", "steps", "arms", "switch_cost", "policy", "capacity", "seed", "regret"]
    )
    for experiment in experiments:
        for point in experiment.points:
            setting_values = [
                experiment.figure,
                point.trace,
                point.steps,
                point.arms,
                point.switch_cost,
            ]
            for setting, by_seed in zip(point.policies, regrets[point].T, strict=True):
                writer.writerows(
                    [*setting_values, *setting, *run] for run in enumerate(by_seed.tolist())
                )


def _group_panels(experiment: Experiment) -> dict[str, list[Point]]:
    panels: dict[str, list[Point]] = {}
    for point in experiment.points:
        panels.setdefault(TRACE_TITLES[point.trace], []).append(point)
    return panels
