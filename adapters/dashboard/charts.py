"""Time series as the specifications that static/charts.js draws."""

from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Literal, TypedDict

from armful.adapters.operations.records import ConfigRecord, TimeSeries
from armful.engine.metrics import Totals

COLOR_COUNT = 10
MAX_POINT_COUNT = 96


class Series(TypedDict):
    """`color` names a CSS class `color-COLOR`. A value of None is a gap."""

    name: str
    color: str
    values: list[float | None]


class Chart(TypedDict):
    """Bars are stacked. Each bucket runs from its start for `resolution` seconds.

    `markers` are the times and labels of vertical lines.
    """

    kind: Literal["bars", "line"]
    unit: Literal["number", "share", "seconds"]
    starts: list[int]
    resolution: int
    series: list[Series]
    markers: list[tuple[float, str]]


_GetValue = Callable[[Totals], float | None]


def assign_colors(arms: Iterable[str]) -> dict[str, str]:
    """Return a color for each of `arms`. Given the config's order, every page agrees."""
    return {arm: str(index % COLOR_COUNT) for index, arm in enumerate(arms)}


def build_overview_charts(series: TimeSeries, is_staged: bool) -> dict[str, Chart]:
    """Return the charts of cost, traffic, label coverage and label delay or budget spent."""
    costs: list[tuple[str, str, _GetValue]] = [("Loss", "0", attrgetter("loss"))]
    if is_staged:
        costs.append(("Spending", "1", attrgetter("spending_cost")))
    else:
        costs.append(("Downloads", "1", attrgetter("switching_cost")))
        costs.append(("Feedback", "4", attrgetter("requesting_cost")))
    traffic = ("Rounds" if is_staged else "Picks", "2", attrgetter("pick_count"))
    coverage = ("Labelled", "0", attrgetter("label_coverage"))
    delay = ("Mean delay", "4", attrgetter("mean_label_delay_seconds"))
    return {
        "cost": _build_chart(series, "bars", "number", costs),
        "traffic": _build_chart(series, "bars", "number", [traffic]),
        "coverage": _build_chart(series, "line", "share", [coverage]),
        "delay": _build_chart(series, "line", "seconds", [delay]),
        "spent": _build_chart(series, "bars", "number", [("Spent", "1", attrgetter("spent"))]),
    }


def build_traffic_share_chart(series: TimeSeries, colors: dict[str, str]) -> Chart:
    """Return each arm's share of the served picks. Beyond ten arms, the rest share a series."""
    served_counts: Counter[str] = Counter()
    for point in series.points:
        served_counts.update(point.totals.served_by_arm)
    busiest = [arm for arm, _ in (+served_counts).most_common(COLOR_COUNT)]
    other_arms = set(+served_counts) - set(busiest)

    def create_share_getter(arms: Iterable[str]) -> _GetValue:
        def get_share(totals: Totals) -> float | None:
            total = sum(totals.served_by_arm.values())
            return sum(totals.served_by_arm.get(arm, 0) for arm in arms) / total if total else None

        return get_share

    # An arm that has left the config, or whose color is taken, gets an unused color.
    arms_by_color: dict[str, str] = {}
    for arm in sorted(busiest, key=lambda arm: arm not in colors):
        candidates = [colors.get(arm), *map(str, reversed(range(COLOR_COUNT)))]
        arms_by_color[next(each for each in candidates if each and each not in arms_by_color)] = arm
    columns = [
        (arm, color, create_share_getter([arm])) for color, arm in sorted(arms_by_color.items())
    ]
    if other_arms:
        columns.append((f"{len(other_arms):,} more", "other", create_share_getter(other_arms)))
    return _build_chart(series, "bars", "share", columns)


def mark_config_changes(chart: Chart, config: ConfigRecord) -> Chart:
    """Return `chart` with a marker for each version of `config` after the first."""
    versions = [each for each in reversed(config.versions) if each.version > 1]
    return {**chart, "markers": [(each.at, f"config {each.version}") for each in versions]}


def _build_chart(
    series: TimeSeries,
    kind: Literal["bars", "line"],
    unit: Literal["number", "share", "seconds"],
    columns: Iterable[tuple[str, str, _GetValue]],
) -> Chart:
    def list_values(get_value: _GetValue) -> list[float | None]:
        values = (get_value(point.totals) for point in series.points)
        return [value and round(value, 5) for value in values]

    return Chart(
        kind=kind,
        unit=unit,
        starts=[point.start for point in series.points],
        resolution=series.resolution,
        markers=[],
        series=[
            Series(name=name, color=color, values=list_values(get)) for name, color, get in columns
        ],
    )
