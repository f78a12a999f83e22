"""The engine's Prometheus metrics."""

from collections import defaultdict
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from armful.engine.ports.observer import Committed

_APP_COUNTERS = {
    "events": "Events applied and stored.",
    "decisions": "Decisions issued.",
    "refusals": "Events and messages answered with an error.",
    "policy_faults": "Decisions issued without the policy, because it failed.",
    "cost": "Loss, switching, feedback and spending charged.",
}


class EngineMetrics:
    """Counters labelled by app. A device label would have too many values."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._commits = Counter("armful_commits", "Group commits.", registry=registry)
        self._app_counters = [
            Counter(f"armful_{name}", description, ["app"], registry=registry)
            for name, description in _APP_COUNTERS.items()
        ]

    def add_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        """Export the result of `get_value` as armful_`name`. It is called on the HTTP thread."""
        Gauge(f"armful_{name}", description, registry=self.registry).set_function(get_value)

    def record_commit(self, group: list[Committed]) -> None:
        """Add one commit's devices to the counters."""
        self._commits.inc()
        rows = defaultdict(list)
        for each in group:
            decision_count = len(each.decisions)
            fault_count = decision_count if each.fault else 0
            rows[each.app].append(
                (each.event_count, decision_count, each.refused, fault_count, each.cost)
            )
        for app, app_rows in rows.items():
            for counter, column in zip(
                self._app_counters, zip(*app_rows, strict=True), strict=True
            ):
                counter.labels(app).inc(max(sum(column), 0))
