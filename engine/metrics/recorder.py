"""Accumulating picks, predictions, labels and charges into time buckets."""

from collections.abc import Iterable, Mapping
from operator import itemgetter

from armful.engine.core.buckets import BUCKET_SECONDS, Buckets, Metrics
from armful.engine.core.ledger import Ledger
from armful.engine.metrics.buckets import (
    COMPARISON,
    COMPARISON_REPLICATE_COUNT,
    COMPARISON_WIDTH,
    DIFFERENCE,
    HOLDOUT,
    TOTALS,
    TRAFFIC,
    DifferenceField,
    HoldoutField,
    TotalField,
    TrafficField,
    encode_key,
)
from armful.engine.metrics.stratum import Sampling, Stratum

_TOTALS_KEY = encode_key(TOTALS)
_OFFSET_MASK = ~31  # runs of 32 offsets share a replicate, so their labels are summed together

LabelledOffset = tuple[int, str, Mapping[str, float], str]
"""A step's offset in its lease, its served arm, each scored arm's loss, and its context."""

_LabelSource = tuple[float, Stratum | None, str, bool]  # bucket, stratum, group, has_prediction
_LabelPattern = tuple[int, str, str, tuple[str, ...]]  # masked offset, context, served, scored arms


class MetricsRecorder:
    """Collects the metrics of one app, from any number of its devices, until `take_buckets`.

    Every `at` is a Unix time in seconds, and every loss is scaled to 0..1. A `stratum` is the
    lease's, or None if the device has no default arm or the lease is unknown.
    """

    __slots__ = ("_buckets", "_labels")

    def __init__(self) -> None:
        self._buckets: dict[float, Metrics] = {}
        self._labels: dict[_LabelSource, dict[_LabelPattern, list[Mapping[str, float]]]] = {}

    def record_ledger(
        self, at: float, before: Ledger, after: Ledger, has_default_arm: bool = False
    ) -> None:
        """Add the change from `before` to `after`, so that the buckets sum to the ledgers."""
        switching_cost = after.switching_cost - before.switching_cost
        requesting_cost = after.requesting_cost - before.requesting_cost
        totals = self._get_totals(at)
        totals[TotalField.LABELS] += after.steps - before.steps
        totals[TotalField.LOSS] += after.loss - before.loss
        totals[TotalField.SWITCHES] += after.switches - before.switches
        totals[TotalField.SWITCHING_COST] += switching_cost
        totals[TotalField.FEEDBACK_REQUESTS] += after.feedback_requests - before.feedback_requests
        totals[TotalField.REQUESTING_COST] += requesting_cost
        totals[TotalField.SPENT] += after.spent - before.spent
        totals[TotalField.SPENDING_COST] += after.spending_cost - before.spending_cost
        if has_default_arm:
            totals[TotalField.OVERHEAD_COST] += switching_cost + requesting_cost

    def record_default_download(self, at: float, switch_cost: float) -> None:
        """Credit the one download that a new device would need to serve only the default arm."""
        self._get_totals(at)[TotalField.OVERHEAD_COST] -= switch_cost

    def record_picks(self, at: float, stratum: Stratum | None, count: int) -> None:
        """Add `count` steps or rounds, labelled or not, that were served under one lease."""
        self._get_totals(at)[TotalField.PICKS] += count
        if stratum is not None:
            key = encode_key(DIFFERENCE, stratum.series, 0)
            _get_values(self._get_bucket(at), key, DifferenceField.FIELD_COUNT)[
                DifferenceField.PICKS
            ] += count

    def record_predictions(self, at: float, served: str, count: int = 1) -> None:
        """Add `count` recorded predictions that the arm `served` served."""
        self._get_totals(at)[TotalField.PREDICTIONS] += count
        key = encode_key(TRAFFIC, served)
        _get_values(self._get_bucket(at), key, TrafficField.FIELD_COUNT)[TrafficField.SERVED] += (
            count
        )

    def record_label_delays(self, at: float, delays: Iterable[float]) -> None:
        """Add the seconds from each of some predictions to its label."""
        totals = self._get_totals(at)
        for delay in delays:
            totals[TotalField.LABEL_DELAY_SECONDS] += max(0.0, delay)
            totals[TotalField.TIMED_LABELS] += 1

    def record_labels(
        self,
        at: float,
        stratum: Stratum | None,
        labels: Iterable[LabelledOffset],
        group: str = "",
        has_prediction: bool = False,
    ) -> None:
        """Add `labels` of one lease. Their losses must not change afterwards.

        `has_prediction` means that `record_predictions` has already counted their traffic.
        """
        source = at // BUCKET_SECONDS, stratum, group, has_prediction
        patterns = self._labels.setdefault(source, {})
        offset_mask = 0 if stratum is None else _OFFSET_MASK
        for offset, served, losses, context in labels:
            pattern = offset & offset_mask, context, served, tuple(losses)
            if (rows := patterns.get(pattern)) is None:
                patterns[pattern] = [losses]
            else:
                rows.append(losses)

    def sum_labels(self) -> None:
        """Add the recorded labels to the buckets, and release their losses."""
        for (index, stratum, group, has_prediction), patterns in self._labels.items():
            for (offset, context, served, arms), rows in patterns.items():
                bucket, count = self._buckets.setdefault(index, {}), len(rows)
                sums = rows[0] if count == 1 else {a: sum(map(itemgetter(a), rows)) for a in arms}
                traffic = _get_values(bucket, encode_key(TRAFFIC, served), TrafficField.FIELD_COUNT)
                traffic[TrafficField.SERVED] += 0 if has_prediction else count
                traffic[TrafficField.LABELS] += count
                traffic[TrafficField.LOSS] += sums[served]
                if stratum is not None:
                    replicate = stratum.get_replicate(offset)
                    _add_differences(bucket, stratum, replicate, served, count, sums)
                    _add_comparisons(bucket, stratum, replicate, context, group, count, sums)
                    if stratum.sampling is Sampling.HOLDOUT:
                        _add_holdout_differences(bucket, stratum, replicate, count, sums)
        self._labels.clear()

    def take_buckets(self) -> Buckets:
        """Return all that was recorded, by each bucket's start in Unix seconds, and reset."""
        self.sum_labels()
        buckets = {int(index) * BUCKET_SECONDS: bucket for index, bucket in self._buckets.items()}
        self._buckets = {}
        return buckets

    def _get_bucket(self, at: float) -> Metrics:
        return self._buckets.setdefault(at // BUCKET_SECONDS, {})

    def _get_totals(self, at: float) -> list[float]:
        return _get_values(self._get_bucket(at), _TOTALS_KEY, TotalField.FIELD_COUNT)


def _get_values(bucket: Metrics, key: str, width: int) -> list[float]:
    if (values := bucket.get(key)) is None:
        values = bucket[key] = [0.0] * width
    return values


def _add_differences(
    bucket: Metrics,
    stratum: Stratum,
    replicate: int,
    served: str,
    count: int,
    sums: Mapping[str, float],
) -> None:
    if stratum.sampling is Sampling.UNMEASURED:
        return
    is_control = stratum.sampling is Sampling.CONTROL
    reference_arm = stratum.reference_arm if is_control else stratum.default_arm
    key = encode_key(DIFFERENCE, stratum.series, replicate)
    values = _get_values(bucket, key, DifferenceField.FIELD_COUNT)
    values[DifferenceField.LABELS] += count
    if served != reference_arm:
        values[DifferenceField.DIFFERING] += count
        if (reference_loss := _get_reference_loss(sums, reference_arm)) is not None:
            values[DifferenceField.COMPARED] += count
            values[DifferenceField.DIFFERENCE] += reference_loss - sums[served]


def _add_holdout_differences(
    bucket: Metrics, stratum: Stratum, replicate: int, count: int, sums: Mapping[str, float]
) -> None:
    reference_loss = _get_reference_loss(sums, stratum.reference_arm)
    if reference_loss is not None and stratum.default_arm in sums:
        key = encode_key(HOLDOUT, stratum.holdout_series, replicate)
        values = _get_values(bucket, key, HoldoutField.FIELD_COUNT)
        difference = sums[stratum.default_arm] - reference_loss
        values[HoldoutField.LABELS] += count
        values[HoldoutField.WEIGHT] += stratum.weight * count
        values[HoldoutField.WEIGHTED_DIFFERENCE] += stratum.weight * difference


def _get_reference_loss(sums: Mapping[str, float], reference_arm: str | None) -> float | None:
    return 0.0 if reference_arm is None else sums.get(reference_arm)


def _add_comparisons(
    bucket: Metrics,
    stratum: Stratum,
    replicate: int,
    context: str,
    group: str,
    count: int,
    sums: Mapping[str, float],
) -> None:
    default_arm = stratum.default_arm
    if (default_loss := sums.get(default_arm)) is None:
        return
    replicate %= COMPARISON_REPLICATE_COUNT
    # Every label has one context, if only "", so the contexts sum to the overall comparison.
    segments = [("context", context), ("group", group)] if group else [("context", context)]
    for arm, loss in sums.items():
        if arm != default_arm:
            for segment in segments:
                key = encode_key(COMPARISON, default_arm, arm, *segment)
                values = _get_values(bucket, key, COMPARISON_WIDTH)
                values[replicate] += count
                values[COMPARISON_REPLICATE_COUNT + replicate] += loss - default_loss
                values[-1] += default_loss
