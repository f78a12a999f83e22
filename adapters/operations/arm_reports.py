"""Each arm's rollout state, and whether it can be retired."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

from armful.adapters.operations.device_records import get_hosted_arms
from armful.adapters.operations.metrics_reader import MetricsReader
from armful.adapters.operations.periods import Period
from armful.adapters.operations.records import ArmRecord, DeviceRecord, RolloutState
from armful.engine.hosting.app import HostingApp
from armful.engine.metrics import ArmMetrics, LossComparison, compute_arm_metrics
from armful.engine.protocol.errors import NoFeasibleArmError

# An arm that is worse overall may be a specialist for a segment in which it was never tried.
_MAJOR_SEGMENT_SHARE = 0.2
_MIN_SEGMENT_LABEL_COUNT = 10


async def load_arm_metrics(
    reader: MetricsReader,
    name: str,
    app: HostingApp,
    period: Period,
    changed_at: Mapping[str, float],
) -> tuple[dict[str, ArmMetrics], dict[str, ArmMetrics]]:
    """Return the arms' metrics for all of `period`, and for their current versions only.

    `changed_at` is when each arm's model file was last replaced. Buckets name arms without
    versions, so a comparison starts once both the arm and the default arm have theirs.
    """

    async def compute_since(since: float | None, arms: list[str]) -> dict[str, ArmMetrics]:
        bucket = await reader.sum_metrics(name, Period(since, period.until))
        return compute_arm_metrics(bucket, arms, app.default_arm)

    whole_period = await compute_since(period.since, list(app.arms_by_name))
    arms_by_start: dict[float, list[str]] = {}
    for arm in app.arms_by_name:
        start = max(changed_at.get(arm, 0.0), changed_at.get(app.default_arm or "", 0.0))
        if (period.since or 0.0) < start < (period.until or float("inf")):
            arms_by_start.setdefault(start, []).append(arm)
    current_versions = dict(whole_period)
    for start, arms in arms_by_start.items():
        current_versions |= await compute_since(start, arms)
    return whole_period, current_versions


def build_arm_records(
    app: HostingApp,
    devices: Sequence[DeviceRecord],
    traffic: Mapping[str, ArmMetrics],
    losses: Mapping[str, ArmMetrics],
) -> list[ArmRecord]:
    """Return a record for each arm of `app`, given its active `devices` and the arms' metrics."""
    hosting = Counter(arm for device in devices for arm in get_hosted_arms(device))
    shadow = Counter(arm for device in devices for arm in device.shadow)
    serving = Counter(arm for device in devices for arm in device.arms) - shadow
    failed = Counter(arm for device in devices for arm in device.unloadable)
    supported = _count_supporting_devices(app, devices)
    ranking = _Ranking(losses)
    records = []
    for arm in app.arms_by_name:
        metrics = losses[arm]
        conditions: dict[RolloutState, object] = {
            "default": arm == app.default_arm,
            "serving": serving[arm],
            "fallback": arm == app.fallback_arm,
            "shadow": shadow[arm],
            "unsupported": devices and not supported[arm],
            "rejected": _get_lower_bound(metrics.comparison) > 0,
            "idle": metrics.comparison.label_count or metrics.served_count,
            "untested": True,
        }
        state = next(state for state, holds in conditions.items() if holds)
        can_retire, reason = False, _find_reason_to_keep(arm, app, serving[arm])
        if not reason:
            can_retire, reason = ranking.check_dominated(metrics)
        records.append(
            ArmRecord(
                name=arm,
                state=state,
                device_count=hosting[arm],
                serving_device_count=serving[arm],
                shadow_device_count=shadow[arm],
                failed_device_count=failed[arm],
                supported_device_count=supported[arm],
                served_count=traffic[arm].served_count,
                traffic_share=traffic[arm].traffic_share,
                comparison=metrics.comparison,
                by_context=metrics.by_context,
                by_group=metrics.by_group,
                can_retire=can_retire,
                retirement_reason=reason,
            )
        )
    return records


class _Ranking:
    """The best loss differences, overall and by segment. The default arm's is 0."""

    def __init__(self, metrics: Mapping[str, ArmMetrics]) -> None:
        self._best_upper_bound, self._best_arm = 0.0, "the default arm"
        self._best_by_segment: dict[str, float] = {}
        self._label_counts: Counter[str] = Counter()
        for arm, each in metrics.items():
            bound = (each.comparison.difference or 0.0) + (each.comparison.ci95 or 0.0)
            if bound < self._best_upper_bound:
                self._best_upper_bound, self._best_arm = bound, arm
            for segment, comparison in _get_segments(each).items():
                best = self._best_by_segment.get(segment, 0.0)
                self._best_by_segment[segment] = min(best, comparison.difference or 0.0)
                self._label_counts[segment] += comparison.label_count
        self._total_label_count = sum(each.comparison.label_count for each in metrics.values())

    def check_dominated(self, metrics: ArmMetrics) -> tuple[bool, str]:
        """Return whether the arm is worse overall and best nowhere, and the reason."""
        if metrics.comparison.difference is None:
            return False, "too few labels compare it with the default arm"
        comparisons = _get_segments(metrics)
        for segment, label_count in self._label_counts.items():
            comparison = comparisons.get(segment, LossComparison(0))
            if 0 > (comparison.difference or 0.0) <= self._best_by_segment[segment]:
                return False, f"it has the lowest loss in {segment}"
            is_major = label_count >= _MAJOR_SEGMENT_SHARE * self._total_label_count
            if is_major and comparison.label_count < _MIN_SEGMENT_LABEL_COUNT:
                return False, f"too few labels evaluate it in {segment}"
        if _get_lower_bound(metrics.comparison) <= self._best_upper_bound:
            return False, "it is not significantly worse than any other arm"
        return True, f"it is worse than {self._best_arm}, and best in no context or group"


def _get_lower_bound(comparison: LossComparison) -> float:
    return (comparison.difference or 0.0) - (comparison.ci95 or 0.0)


def _get_segments(metrics: ArmMetrics) -> dict[str, LossComparison]:
    return {
        f"{dimension} {name}": comparison
        for dimension, segments in (("context", metrics.by_context), ("group", metrics.by_group))
        for name, comparison in segments.items()
    }


def _find_reason_to_keep(arm: str, app: HostingApp, serving_count: int) -> str:
    if arm in (app.default_arm, app.fallback_arm):
        return f"it is the {'default' if arm == app.default_arm else 'fallback'} arm"
    if serving_count:
        return f"it serves on {serving_count:,} device{'s' * (serving_count != 1)}"
    return "" if app.default_arm else "the app has no default_arm to compare it with"


def _count_supporting_devices(app: HostingApp, devices: Sequence[DeviceRecord]) -> Counter[str]:
    supported: Counter[str] = Counter()
    hardware = Counter((device.memory_mb, tuple(device.tags)) for device in devices)
    for (memory_mb, tags), count in hardware.items():
        with suppress(NoFeasibleArmError):
            problem = app.build_problem(memory_mb=memory_mb, tags=tags)
            supported.update(dict.fromkeys(problem.arms, count))
    return supported
