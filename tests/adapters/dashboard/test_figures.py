import pytest
from msgspec.structs import replace

from armful.adapters.dashboard import formatting
from armful.adapters.dashboard.charts import COLOR_COUNT, assign_colors, build_traffic_share_chart
from armful.adapters.dashboard.heat_map import get_verdict
from armful.adapters.operations.records import SeriesPoint, TimeSeries
from armful.engine.metrics import LossComparison, compute_totals


def test_traffic_shares_sum_to_one_with_a_distinct_color_for_each_series():
    counts = {f"arm-{index}": index + 1 for index in range(25)} | {"removed": 100}
    empty = compute_totals({})
    points = [SeriesPoint(0, replace(empty, served_by_arm=counts)), SeriesPoint(5, empty)]
    colors = assign_colors(list(counts)[:-1])
    series = build_traffic_share_chart(TimeSeries("cams", 5, points), colors)["series"]
    assert len({each["color"] for each in series}) == len(series) == COLOR_COUNT + 1
    assert series[-1]["name"] == "16 more" and "removed" in [each["name"] for each in series]
    assert sum(each["values"][0] for each in series) == pytest.approx(1, abs=1e-3)
    assert all(each["values"][1] is None for each in series)


def test_a_difference_counts_only_if_its_interval_excludes_zero():
    comparisons = [LossComparison(50, difference, 0.1) for difference in (-0.2, -0.1, 0.05, 0.2)]
    verdicts = map(get_verdict, [*comparisons, LossComparison(0)])
    assert list(verdicts) == ["better", "unclear", "unclear", "worse", "unclear"]


def test_small_and_large_values_are_formatted_without_misleading():
    assert list(map(formatting.format_share, (0, 1e-5, 0.25, 1))) == [
        "0%",
        "<0.1%",
        "25.0%",
        "100%",
    ]
    assert list(map(formatting.format_amount, (-0.01, -12.34, 12345.6))) == [
        "0.0",
        "−12.3",
        "12,346",
    ]
    assert list(map(formatting.format_duration, (0.25, 90, 86400 * 12))) == [
        "0.2 s",
        "1.5 min",
        "12 d",
    ]
