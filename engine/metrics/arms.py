"""Each arm's traffic, and its loss against the default arm's on the same steps."""

from collections import defaultdict
from collections.abc import Sequence
from math import sqrt

import numpy as np
from msgspec import Struct

from armful.engine.core.arrays import Floats
from armful.engine.metrics.buckets import (
    COMPARISON,
    COMPARISON_REPLICATE_COUNT,
    COMPARISON_WIDTH,
    TRAFFIC,
    ReadOnlyBucket,
    TrafficField,
    select_values,
)
from armful.engine.metrics.replicates import (
    Estimate,
    compute_degrees_of_freedom,
    compute_ratio_residuals,
    has_enough_labels,
)

MAX_SEGMENT_COUNT = 64


class LossComparison(Struct, frozen=True):
    """Scaled loss per step, on the steps on which both the arm and the default arm were scored.

    All but `label_count` are None without enough evidence.
    """

    label_count: int
    difference: float | None = None
    """The arm's loss less the default arm's. Negative means that the arm is better."""
    ci95: float | None = None
    """Half the width of the 95% interval around `difference`."""
    loss: float | None = None
    default_loss: float | None = None


class ArmMetrics(Struct, frozen=True):
    served_count: int
    traffic_share: float
    """From 0 to 1, of the steps whose served arm a prediction or a label names."""
    label_count: int
    """Labels of the steps that this arm served."""
    served_loss: float | None
    """Their mean loss. It is no basis for comparing arms, which serve different steps."""
    comparison: LossComparison
    by_context: dict[str, LossComparison]
    by_group: dict[str, LossComparison]


def compute_arm_metrics(
    bucket: ReadOnlyBucket,
    arms: Sequence[str],
    default_arm: str | None,
    max_segment_count: int = MAX_SEGMENT_COUNT,
) -> dict[str, ArmMetrics]:
    """Return the metrics of each of `arms`, for the period whose buckets sum to `bucket`.

    `by_context` and `by_group` are each limited to the `max_segment_count` names that have the
    most labels over all arms. Without `default_arm`, no comparison has labels.
    """
    traffic = {arm: values for (arm,), values in select_values(bucket, TRAFFIC)}
    total_served = sum(values[TrafficField.SERVED] for values in traffic.values())
    overall: dict[str, Floats] = defaultdict(lambda: np.zeros(COMPARISON_WIDTH))
    segments: dict[str, dict[str, dict[str, Floats]]] = {"context": {}, "group": {}}
    for (arm, dimension, name), values in select_values(bucket, COMPARISON, default_arm or ""):
        if dimension == "context":
            overall[arm] += values
        if name:
            segments[dimension].setdefault(name, {})[arm] = np.array(values)
    by_context = _compare_segments(segments["context"], max_segment_count)
    by_group = _compare_segments(segments["group"], max_segment_count)

    metrics = {}
    for arm in arms:
        served, labels, loss = traffic.get(arm, [0.0] * TrafficField.FIELD_COUNT)
        metrics[arm] = ArmMetrics(
            served_count=round(served),
            traffic_share=served / total_served if total_served else 0.0,
            label_count=round(labels),
            served_loss=loss / labels if labels else None,
            comparison=_compare_losses(overall[arm]),
            by_context=by_context[arm],
            by_group=by_group[arm],
        )
    return metrics


def _compare_segments(
    segments: dict[str, dict[str, Floats]], max_count: int
) -> defaultdict[str, dict[str, LossComparison]]:
    """Turn values by segment and arm into comparisons by arm and segment."""

    def count_labels(name: str) -> float:
        return float(sum(v[:COMPARISON_REPLICATE_COUNT].sum() for v in segments[name].values()))

    comparisons: defaultdict[str, dict[str, LossComparison]] = defaultdict(dict)
    for name in sorted(sorted(segments, key=count_labels, reverse=True)[:max_count]):
        for arm, values in segments[name].items():
            comparisons[arm][name] = _compare_losses(values)
    return comparisons


def _compare_losses(values: Floats) -> LossComparison:
    labels, differences = values[:-1].reshape(2, COMPARISON_REPLICATE_COUNT)
    label_count = float(labels.sum())
    if not has_enough_labels(labels):
        return LossComparison(round(label_count))
    difference, residuals = compute_ratio_residuals(differences, labels)
    default_loss = float(values[-1]) / label_count
    # One pseudo-observation of typical size keeps the interval open if every difference was zero.
    variance = float(residuals @ residuals) + (sqrt(default_loss) / label_count) ** 2
    estimate = Estimate(difference, variance, compute_degrees_of_freedom(labels))
    return LossComparison(
        round(label_count), difference, estimate.half_width, default_loss + difference, default_loss
    )
