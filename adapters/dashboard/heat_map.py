"""A table of each arm's loss against the default arm, by context or by group."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import ceil
from typing import NamedTuple

from armful.adapters.operations.records import ArmRecord
from armful.engine.metrics import LossComparison

LEVEL_COUNT = 4


class Cell(NamedTuple):
    """`level` is the color's intensity, from 0 to LEVEL_COUNT. `is_best` is within the column."""

    comparison: LossComparison
    level: int
    is_best: bool


class HeatMap(NamedTuple):
    """`segments` name the columns, and `rows` are by arm."""

    segments: list[str]
    rows: dict[str, list[Cell]]


def get_verdict(comparison: LossComparison) -> str:
    """Return "better" or "worse" if the 95% interval excludes zero, and otherwise "unclear"."""
    difference = comparison.difference or 0.0
    if abs(difference) <= (comparison.ci95 or 0.0):
        return "unclear"
    return "better" if difference < 0 else "worse"


def build_heat_map(
    arms: Sequence[ArmRecord],
    shown_arms: Sequence[ArmRecord],
    get_segments: Callable[[ArmRecord], Mapping[str, LossComparison]],
) -> HeatMap:
    """Return rows for those `shown_arms` that have labels. The best is taken from all `arms`."""
    label_counts: Counter[str] = Counter()
    lowest: dict[str, float] = {}
    for arm in arms:
        for segment, comparison in get_segments(arm).items() if arm.state != "default" else ():
            label_counts[segment] += comparison.label_count
            if get_verdict(comparison) == "better":
                lowest[segment] = min(lowest.get(segment, 0.0), comparison.difference or 0.0)
    segments = sorted(+label_counts)
    # Improvements set the scale, so that one very bad arm does not wash out the other colors.
    full_scale = -min(lowest.values(), default=-0.1)

    def build_cell(arm: ArmRecord, segment: str) -> Cell:
        comparison = get_segments(arm).get(segment, LossComparison(0))
        if get_verdict(comparison) == "unclear":
            return Cell(comparison, 0, False)
        level = ceil(LEVEL_COUNT * min(abs(comparison.difference or 0.0) / full_scale, 1.0))
        return Cell(comparison, level, comparison.difference == lowest.get(segment))

    rows = {
        arm.name: [build_cell(arm, segment) for segment in segments]
        for arm in shown_arms
        if arm.state != "default" and get_segments(arm)
    }
    return HeatMap(segments, rows)
