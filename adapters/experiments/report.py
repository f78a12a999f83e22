"""Selecting the figures of a result, and rendering them on one self-contained page."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from io import StringIO

from matplotlib import rc_context
from matplotlib.figure import Figure

from armful.adapters.experiments import plots
from armful.adapters.experiments.formatting import (
    describe_best_arm,
    describe_costs,
    describe_setting,
)
from armful.adapters.experiments.study import Outcome, Study
from armful.adapters.experiments.templates import render_template
from armful.adapters.experiments.time_series import ReplayTimeSeries
from armful.engine.protocol.errors import ArmfulError, format_suggestion

_MAX_BARS = 24
_MAX_TIMELINES = 3
_SWEPT_SETTINGS = {
    "capacity": "capacity",
    "switch_cost": "switch cost",
    "feedback_cost": "feedback cost",
    "memory_mb": "memory (MB)",
}


class Report:
    """Figures are drawn around the reference: the cheapest outcome at the first costs given."""

    def __init__(self, study: Study, outcomes: Sequence[Outcome]) -> None:
        self._study, self._outcomes = study, outcomes
        self._ranked = sorted(
            (outcome for outcome in outcomes if outcome.case.costs == outcomes[0].case.costs),
            key=lambda outcome: outcome.regret,
        )
        self._reference = self._ranked[0]
        # A policy has one color in every figure. Policies beyond the palette are not drawn.
        labels = dict.fromkeys(outcome.case.label for outcome in [*self._ranked, *outcomes])
        self._colors = dict(zip(labels, plots.COLORS, strict=False))

    def draw_figure(self, kind: str) -> Figure:
        kinds: dict[str, Callable[[], Figure]] = {
            "regret": lambda: plots.plot_regret(self._time_series, self._colors),
            "costs": lambda: plots.plot_costs(self._ranked[:_MAX_BARS]),
            "timeline": lambda: plots.plot_timeline(self._time_series[0][1]),
            "sweep": lambda: plots.plot_sweep(self._panels, self._colors),
        }
        if kind not in kinds:
            raise ArmfulError(f"There is no plot {kind!r}. {format_suggestion(kind, kinds)}")
        if kind == "sweep" and not self._panels:
            raise ArmfulError("Nothing was swept. Compare several capacities or costs.")
        return kinds[kind]()

    def render_page(self, summary_html: str) -> str:
        """Return the whole page. `summary_html` is rendered by a template, and so is escaped."""
        reference = self._reference
        return render_template(
            "report.html",
            name=self._study.recording.name,
            summary_html=summary_html,
            setting=describe_setting(reference),
            costs=describe_costs(reference.case.costs),
            baseline=describe_best_arm(reference),
            is_fleet=len(reference.best_by_device) > 1,
            bar_limit=_MAX_BARS if len(self._ranked) > _MAX_BARS else None,
            svgs={
                kind: _render_svg(self.draw_figure(kind), kind)
                for kind in ("regret", "costs", *(["sweep"] if self._panels else []))
            },
            timeline_svgs={
                label: _render_svg(plots.plot_timeline(series), label)
                for label, series in self._time_series[:_MAX_TIMELINES]
            },
        )

    @cached_property
    def _time_series(self) -> list[tuple[str, ReplayTimeSeries]]:
        """Each policy's time series at the reference setting, cheapest first."""
        selected = [
            o
            for o in self._ranked
            if self._list_differences(o) == [] and o.case.label in self._colors
        ]
        return [
            (o.case.label, o.time_series)
            for o in self._study.record_time_series(selected)
            if o.time_series
        ]

    @cached_property
    def _panels(self) -> list[plots.SweepPanel]:
        panels = []
        for field, name in _SWEPT_SETTINGS.items():
            outcomes = [o for o in self._outcomes if self._list_differences(o) in ([], [field])]
            points = [(outcome.case.setting.get(field), outcome) for outcome in outcomes]
            if len({value for value, _ in points}) > 1:
                panels.append((name, points))
        return panels

    def _list_differences(self, outcome: Outcome) -> list[str]:
        """Return the settings in which `outcome` differs from the reference."""
        setting, reference = outcome.case.setting, self._reference.case.setting
        return [field for field in _SWEPT_SETTINGS if setting.get(field) != reference.get(field)]


def _render_svg(figure: Figure, id_salt: str) -> str:
    svg = StringIO()
    # Text stays text, so the browser draws any script that Matplotlib's own font lacks.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": id_salt}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(
            svg,
            format="svg",
            dpi=144,
            metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]),
        )
    document = svg.getvalue()
    return document[document.index("<svg") :]
