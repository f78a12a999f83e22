"""The figures of a replay or a comparison. No pyplot, so no window and no global state."""

from collections.abc import Sequence
from io import BytesIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from armful.adapters.common.terminal import escape_control_characters
from armful.adapters.experiments.formatting import describe_best_arm, describe_size, format_amount
from armful.adapters.experiments.intervals import compute_margin
from armful.adapters.experiments.study import Outcome
from armful.adapters.experiments.time_series import ReplayTimeSeries

# The Okabe-Ito palette, which color-blind readers can distinguish.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#999933")
_HOSTED, _SERVED = "#b5dcf2", "#08306b"
_COST_PARTS = {
    "loss": ("loss", "#8fa9bd"),
    "switching_cost": ("switching", "#d55e00"),
    "requesting_cost": ("feedback", "#009e73"),
}
_WIDTH = 9.0
_MAX_LABEL_LENGTH = 32

Colors = dict[str, str]
SweepPanel = tuple[str, list[tuple[float | None, Outcome]]]
"""The name of the swept setting, and each outcome with its value of that setting."""


class NotebookFigure(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        png = BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def plot_regret(all_series: Sequence[tuple[str, ReplayTimeSeries]], color: Colors) -> Figure:
    figure, (axes,) = _create_figure(3.6)
    lines, extents = [], []
    for label, series in all_series:
        mean, band = series.regret.mean(axis=0), compute_margin(series.regret)
        lines += axes.plot(series.edges, mean, color=color[label], linewidth=1.6)
        if band is not None:
            axes.fill_between(
                series.edges, mean - band, mean + band, color=color[label], alpha=0.15, linewidth=0
            )
        extents.append(float(np.abs(mean).max()))
    axes.set(xlabel="step", xlim=(0, all_series[0][1].edges[-1]))
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
    _format_regret_axis(axes, extents)
    names = [_escape_label(label) for label, _ in all_series]
    figure.legend(lines, names, loc="outside right upper", frameon=False)
    return figure


def plot_costs(outcomes: Sequence[Outcome]) -> Figure:
    figure, (axes,) = _create_figure(1.2 + 0.3 * len(outcomes))
    positions, offsets = np.arange(len(outcomes)), np.zeros(len(outcomes))
    for part, (name, color) in _COST_PARTS.items():
        widths = [outcome.get_mean(part) for outcome in outcomes]
        bars = axes.barh(positions, widths, 0.66, offsets, color=color, label=name)
        offsets = offsets + widths
    label_box = {"color": "white", "pad": 1}
    axes.bar_label(
        bars, [format_amount(cost) for cost in offsets], padding=4, fontsize=9, bbox=label_box
    )
    best = _escape_label(describe_best_arm(outcomes[0]), 2 * _MAX_LABEL_LENGTH)
    axes.axvline(outcomes[0].best_cost, color="black", linestyle=":", linewidth=1.2, label=best)
    names = [f"{_escape_label(o.case.label)}, {describe_size(o)}" for o in outcomes]
    axes.set_yticks(positions, names)
    max_cost = max(offsets.max(), outcomes[0].best_cost) or 1.0
    axes.set(xlabel="cost", xlim=(0, max_cost * 1.14), ylim=(len(outcomes) - 0.4, -0.6))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def plot_timeline(series: ReplayTimeSeries) -> Figure:
    shares = series.timeline
    names = [_escape_label(arm) for arm in shares.arms]
    if shares.other_arm_count:
        names.append(f"{shares.other_arm_count:,} other arms")
    figure, (axes,) = _create_figure(1.1 + 0.21 * len(names))
    image = np.ones((*shares.hosted.shape, 3))
    for share, color in ((shares.hosted, _HOSTED), (shares.served, _SERVED)):
        image += share[..., None] * (to_rgb(color) - image)
    extent = (0, series.edges[-1], len(names) - 0.5, -0.5)
    axes.imshow(image, aspect="auto", interpolation="nearest", extent=extent)
    axes.hlines(np.arange(len(names)) + 0.5, *extent[:2], color="#e4e4e4", linewidth=0.6)
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
    axes.set_xlabel("step")
    handles = [Patch(color=_SERVED, label="served"), Patch(color=_HOSTED, label="hosted only")]
    figure.legend(handles=handles, loc="outside upper right", ncols=2, frameon=False)
    return figure


def plot_sweep(panels: Sequence[SweepPanel], color: Colors) -> Figure:
    figure, all_axes = _create_figure(3.4, len(panels))
    lines = {}
    for axes, (swept, points) in zip(all_axes, panels, strict=True):
        values = sorted({value for value, _ in points}, key=lambda v: (v is None, v))
        extents = []
        for label in color:
            policy_points = sorted(
                (values.index(value), outcome.regret, outcome.margin or 0.0)
                for value, outcome in points
                if outcome.case.label == label
            )
            if policy_points:
                positions, regrets, margins = zip(*policy_points, strict=True)
                lines[label] = axes.errorbar(
                    positions, regrets, margins, color=color[label], marker="o", markersize=4
                ).lines[0]
                extents.append(max(map(abs, regrets)))
        names = ["none" if value is None else f"{value:g}" for value in values]
        tick_interval = len(values) * len(panels) // 20 + 1
        axes.set_xticks(range(0, len(values), tick_interval), names[::tick_interval])
        axes.set(xlabel=swept, xlim=(-0.3, len(values) - 0.7))
        _format_regret_axis(axes, extents)
    names = [_escape_label(label) for label in lines]
    figure.legend(lines.values(), names, loc="outside right upper", frameon=False)
    return figure


def _create_figure(height: float, panels: int = 1) -> tuple[Figure, list[Axes]]:
    figure = NotebookFigure((_WIDTH, height), layout="constrained")
    all_axes = list(figure.subplots(1, panels, squeeze=False)[0])
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_formatter(FuncFormatter(_format_tick))
    return figure, all_axes


def _format_regret_axis(axes: Axes, extents: Sequence[float]) -> None:
    """`extents` are the lines' largest magnitudes. If they differ widely, the scale is symlog."""
    min_extent = max(min(extents, default=0.0), 10.0)
    is_symlog = max(extents, default=0.0) > 20 * min_extent
    if is_symlog:
        linear_limit = 10 ** np.floor(np.log10(min_extent))
        axes.set_yscale("symlog", linthresh=linear_limit)
    axes.set_ylabel(f"regret (log scale past {linear_limit:,.0f})" if is_symlog else "regret")
    axes.axhline(0, color="black", linestyle=":", linewidth=1.2)
    axes.yaxis.set_major_formatter(FuncFormatter(_format_tick))
    axes.grid(axis="y", color="#e8e8e8")


def _format_tick(value: float, position: int) -> str:
    return f"{value:z,.10g}"


def _escape_label(name: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Return `name` shortened to `max_length`, and escaped so that it is not typeset as math."""
    name = escape_control_characters(name)
    if len(name) > max_length:  # names often differ only at their ends
        name = f"{name[: max_length // 2]}…{name[1 - max_length // 2 :]}"
    return name.replace("$", r"\$")
