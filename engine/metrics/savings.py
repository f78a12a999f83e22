"""The cost saved against serving the default arm on every step, with a 95% interval.

Where the default arm is scored, a label gives (default - served) directly. Elsewhere

    default - served = (default - reference) + (reference - served).

The second term is observed on the control steps themselves. The first is observed in randomized
holdout windows, and is weighted by the odds against each window's draw.
"""

from math import sqrt

import numpy as np
from msgspec import Struct

from armful.engine.core.arrays import Floats
from armful.engine.metrics.buckets import (
    DEFAULT_SERIES,
    DIFFERENCE,
    HOLDOUT,
    PAIRED_SERIES,
    SAVINGS_REPLICATE_COUNT,
    TRAFFIC,
    UNMEASURED_SERIES,
    UNPAIRED_SERIES,
    DifferenceField,
    HoldoutField,
    ReadOnlyBucket,
    TotalField,
    TrafficField,
    select_values,
)
from armful.engine.metrics.replicates import (
    MIN_LABEL_COUNT,
    Estimate,
    compute_degrees_of_freedom,
    compute_ratio_residuals,
    has_enough_labels,
    sum_estimates,
)
from armful.engine.metrics.totals import get_total_values

MAX_UNMEASURED_SHARE = 0.25
_ROUNDING_ERROR_PER_STEP = 1e-12


class Savings(Struct, frozen=True, kw_only=True):
    """Totals over all steps of the period, labelled or not, in units of scaled loss."""

    estimate: float | None = None
    """The default arm's cost less the cost incurred, net of `overhead_cost`. None: see `reason`."""
    ci95: float | None = None
    """Half the width of the 95% interval around `estimate`."""
    reason: str = ""
    """A sentence that says why there is no estimate."""
    default_cost: float | None = None
    """The estimated cost of serving the default arm on every step."""
    overhead_cost: float
    """Downloads and feedback, beyond one download of the default arm on each new device."""
    pick_count: int
    """Steps served while the device had a default arm."""
    label_count: int
    """Labels among them that entered the estimate."""
    unmeasured_share: float
    """The share of the steps, from 0 to 1, with no usable comparison with the default arm."""


def estimate_savings(bucket: ReadOnlyBucket) -> Savings:
    """Estimate the savings of the period whose buckets sum to `bucket`.

    Each step is compared with the default arm that its device had at the time.
    """
    traffic = [values for _, values in select_values(bucket, TRAFFIC)]
    all_label_count = sum(values[TrafficField.LABELS] for values in traffic)
    mean_loss = sum(values[TrafficField.LOSS] for values in traffic) / max(1.0, all_label_count)
    terms: list[Estimate] = []
    pick_count = label_count = measured_count = 0.0
    for series in (DEFAULT_SERIES, PAIRED_SERIES, UNPAIRED_SERIES, UNMEASURED_SERIES):
        table = _read_table(bucket, DIFFERENCE, series, DifferenceField.FIELD_COUNT)
        labels = float(table[DifferenceField.LABELS].sum())
        picks = max(float(table[DifferenceField.PICKS].sum()), labels)
        pick_count, label_count = pick_count + picks, label_count + labels
        difference, measured_share = _estimate_difference(table, picks, mean_loss)
        series_terms = [difference]
        if series != DEFAULT_SERIES:
            holdout_table = _read_table(bucket, HOLDOUT, series, HoldoutField.FIELD_COUNT)
            series_terms.append(_estimate_holdout(holdout_table, picks))
        if None not in series_terms:
            terms += filter(None, series_terms)
            measured_count += picks * measured_share

    unmeasured_count = pick_count - measured_count
    unmeasured_share = unmeasured_count / pick_count if pick_count else 0.0
    overhead_cost = get_total_values(bucket)[TotalField.OVERHEAD_COST]
    estimate = half_width = default_cost = None
    reason = _find_missing_evidence(pick_count, all_label_count, unmeasured_share)
    if not reason:
        total = sum_estimates(terms)
        estimate = total.value - overhead_cost
        half_width = total.half_width + unmeasured_count * _bound_difference(bucket, mean_loss)
        half_width += pick_count * _ROUNDING_ERROR_PER_STEP
        default_cost = max(0.0, pick_count * mean_loss + total.value)
    return Savings(
        estimate=estimate,
        ci95=half_width,
        reason=reason,
        default_cost=default_cost,
        overhead_cost=overhead_cost,
        pick_count=round(pick_count),
        label_count=round(label_count),
        unmeasured_share=unmeasured_share,
    )


def _find_missing_evidence(pick_count: float, label_count: float, unmeasured_share: float) -> str:
    if not pick_count:
        return "No step was served in this period by a device that has a default arm."
    if label_count < MIN_LABEL_COUNT:
        return (
            f"Only {label_count:,.0f} steps have a label in this period; an estimate needs at "
            f"least {MIN_LABEL_COUNT}."
        )
    if unmeasured_share > MAX_UNMEASURED_SHARE:
        return (
            f"For {unmeasured_share:.0%} of the steps, too few labels compare the served arm with "
            f"the default arm; an estimate allows at most {MAX_UNMEASURED_SHARE:.0%}. Choose a "
            "longer period, or wait for more labels."
        )
    return ""


def _bound_difference(bucket: ReadOnlyBucket, mean_loss: float) -> float:
    """Return the allowance for an unmeasured step, which otherwise counts as no saving.

    It is the largest mean difference that any replicate measured, and at most `mean_loss`.
    """
    *_, compared, differences = _read_table(
        bucket, DIFFERENCE, DEFAULT_SERIES, DifferenceField.FIELD_COUNT
    )
    if not has_enough_labels(compared):
        return mean_loss
    return min(mean_loss, float(np.max(abs(differences) / np.maximum(compared, 1))))


def _read_table(bucket: ReadOnlyBucket, kind: str, series: str, field_count: int) -> Floats:
    """Return an array with a row per field and a column per replicate."""
    table = np.zeros((field_count, SAVINGS_REPLICATE_COUNT))
    for (replicate,), values in select_values(bucket, kind, series):
        table[:, replicate] = values
    return table


def _estimate_difference(
    table: Floats, pick_count: float, mean_loss: float
) -> tuple[Estimate | None, float]:
    """Return the total of (reference - served) over a series, and the share that it covers."""
    _, labels, differing, compared, differences = table
    if not labels.any():
        return None, 0.0
    if labels.sum() == pick_count and compared.sum() == differing.sum():
        return Estimate(float(differences.sum())), 1.0
    if not has_enough_labels(labels):
        return None, 0.0
    # A device may score the reference on only some of the steps that another arm serves, so the
    # mean is a product: the share of such steps, and the mean difference on them.
    share, share_residuals = compute_ratio_residuals(differing, labels)
    mean, residuals, measured_share = 0.0, np.zeros(0), 1.0
    sampled_share = labels.sum() / pick_count
    if compared.sum() == differing.sum():
        mean, residuals = compute_ratio_residuals(differences, labels)
    elif has_enough_labels(compared):
        conditional_mean, mean_residuals = compute_ratio_residuals(differences, compared)
        mean = share * conditional_mean
        residuals = share * mean_residuals + conditional_mean * share_residuals
        sampled_share *= compared.sum() / differing.sum()
    else:
        measured_share = 1 - share
    # One pseudo-observation of typical size keeps the interval open if every difference was zero.
    variance = residuals @ residuals + (sqrt(mean_loss) / labels.sum()) ** 2
    variance *= pick_count**2 * (1 - sampled_share)
    estimate = Estimate(pick_count * mean, float(variance), compute_degrees_of_freedom(labels))
    return estimate, measured_share


def _estimate_holdout(table: Floats, control_pick_count: float) -> Estimate | None:
    """Return the total of (default - reference) over the control steps of a series."""
    labels, weights, differences = table
    if not has_enough_labels(labels):
        return None
    mean, residuals = compute_ratio_residuals(differences, weights)
    # The target is the mean of the windows that were not drawn, which varies with the draw too.
    variance = residuals @ residuals * (1 + labels.sum() / weights.sum())
    return Estimate(
        control_pick_count * mean,
        float(control_pick_count**2 * variance),
        compute_degrees_of_freedom(weights),
    )
