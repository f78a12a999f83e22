"""The savings and the arms' figures as Prometheus metrics, with bounded label counts."""

from prometheus_client import CollectorRegistry, Gauge

from armful.adapters.operations.records import ArmRecord, SavingsReport
from armful.adapters.operations.service import FleetService
from armful.engine.metrics import LossComparison

MAX_APP_COUNT = 20
MAX_ARM_COUNT = 32
MAX_SEGMENT_COUNT = 8

_ARM_LABELS = ("app", "arm")
_SEGMENT_LABELS = (*_ARM_LABELS, "context", "group")
_GAUGES = {
    "devices_in_trouble": ("Devices with a fault.", ("app",)),
    "picks": ("Steps served, labelled or not.", ("app",)),
    "label_coverage": ("The labelled share of the picks.", ("app",)),
    "savings": ("Cost saved against the default arm, net of overhead.", ("app",)),
    "savings_ci95": ("Half the width of the 95% interval of the savings.", ("app",)),
    "arm_state": ("1 for the arm's rollout state.", (*_ARM_LABELS, "state")),
    "arm_devices": ("Devices that host the arm.", _ARM_LABELS),
    "arm_traffic_share": ("The share of the steps that the arm served.", _ARM_LABELS),
    "arm_can_retire": ("1 if the arm can be retired.", _ARM_LABELS),
    "arm_loss_difference": ("The arm's loss less the default arm's, per step.", _SEGMENT_LABELS),
    "arm_loss_difference_ci95": ("Half the width of its 95% interval.", _SEGMENT_LABELS),
}


async def collect_fleet_metrics(service: FleetService) -> CollectorRegistry:
    """Return the all-time figures of the busiest apps and arms. Unknown values are omitted."""
    gauges = _Gauges()
    apps = [app for app in (await service.get_status()).apps if app.configured]
    for app in sorted(apps, key=lambda app: -app.pick_count)[:MAX_APP_COUNT]:
        gauges.set("devices_in_trouble", app.trouble_count, app.app)
        gauges.set("picks", app.pick_count, app.app)
        gauges.set("label_coverage", app.label_coverage, app.app)
        if app.kind == "hosting":
            gauges.set_savings(await service.get_savings(app.app))
            arms = (await service.get_arms(app.app)).arms
            arms.sort(key=lambda arm: (-arm.device_count, -arm.served_count))
            for arm in arms[:MAX_ARM_COUNT]:
                gauges.set_arm(app.app, arm)
    return gauges.registry


class _Gauges:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._gauges = {
            name: Gauge(f"armful_{name}", description, labels, registry=self.registry)
            for name, (description, labels) in _GAUGES.items()
        }

    def set(self, name: str, value: float | None, *labels: str) -> None:
        if value is not None:
            self._gauges[name].labels(*labels).set(value)

    def set_savings(self, report: SavingsReport) -> None:
        self.set("savings", report.savings.estimate, report.app)
        self.set("savings_ci95", report.savings.ci95, report.app)

    def set_arm(self, app: str, arm: ArmRecord) -> None:
        self.set("arm_state", 1, app, arm.name, arm.state)
        self.set("arm_devices", arm.device_count, app, arm.name)
        self.set("arm_traffic_share", arm.traffic_share, app, arm.name)
        self.set("arm_can_retire", arm.can_retire, app, arm.name)
        comparisons = {("", ""): arm.comparison}
        comparisons |= {(name, ""): each for name, each in _select_segments(arm.by_context)}
        comparisons |= {("", name): each for name, each in _select_segments(arm.by_group)}
        for segment, comparison in comparisons.items():
            self.set("arm_loss_difference", comparison.difference, app, arm.name, *segment)
            self.set("arm_loss_difference_ci95", comparison.ci95, app, arm.name, *segment)


def _select_segments(segments: dict[str, LossComparison]) -> list[tuple[str, LossComparison]]:
    return sorted(segments.items(), key=lambda item: -item[1].label_count)[:MAX_SEGMENT_COUNT]
