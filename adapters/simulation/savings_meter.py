"""The holdout and the metrics of one simulated hosting device, as its live session has them."""

from msgspec.structs import replace

from armful.adapters.simulation.kernel import SimulatedLease
from armful.engine.core.buckets import Metrics, add_metrics
from armful.engine.core.ledger import Ledger
from armful.engine.hosting.decision import Decision, Observation
from armful.engine.hosting.holdout import Holdout
from armful.engine.hosting.problem import Problem
from armful.engine.metrics import MetricsRecorder, Stratum

_TIMESTAMP = 0.0  # a trace has no clock, so everything is in one bucket
_MAX_BUFFERED_LABELS = 20_000


class FleetMetrics:
    """The metrics of all devices of one simulation."""

    def __init__(self) -> None:
        self.recorder = MetricsRecorder()
        self._total: Metrics = {}
        self._buffered_count = 0

    def count_labels(self, count: int) -> None:
        """Note `count` more labels in `recorder`, whose memory is bounded by summing them."""
        self._buffered_count += count
        if self._buffered_count >= _MAX_BUFFERED_LABELS:
            self.compute_total()

    def compute_total(self) -> Metrics:
        """Return the sum of all that was recorded."""
        for bucket in self.recorder.take_buckets().values():
            add_metrics(self._total, bucket)
        self._buffered_count = 0
        return self._total


class SavingsMeter:
    def __init__(
        self, metrics: FleetMetrics, device_seed: int, group: str, may_override: bool, end: int
    ) -> None:
        """Labels of the steps from `end` on arrive after the trace has ended, and do not count."""
        self._metrics, self._device_seed, self._group = metrics, device_seed, group
        self._may_override, self._end = may_override, end
        self._holdout = Holdout()
        self._stratum: Stratum | None = None
        self._recorded_ledger = Ledger()

    def observe(self, observation: Observation) -> None:
        """Pass an observation that the policy receives to the holdout too."""
        self._holdout.observe(observation)

    def apply_holdout(self, decision: Decision, problem: Problem, step: int) -> Decision:
        """Return the decision to issue at `step`, given the policy's `decision`."""
        decision, self._stratum = self._holdout.apply(
            decision, problem, step, self._device_seed, self._may_override
        )
        return decision

    def record_lease(self, lease: SimulatedLease, problem: Problem, ledger: Ledger) -> None:
        """Record what a live engine would know of `lease` by the end of the trace."""
        recorder, stratum, observation = self._metrics.recorder, self._stratum, lease.observation
        if lease.start == 0 and problem.default_arm is not None:
            recorder.record_default_download(_TIMESTAMP, problem.switch_costs[problem.default_arm])
        recorder.record_picks(_TIMESTAMP, stratum, lease.steps)

        arms = [problem.arms[arm] for arm in lease.decision.arms]
        count = observation.offsets.searchsorted(self._end - lease.start)
        arrays = (observation.offsets, observation.contexts, observation.served, observation.losses)
        names, labels, total_loss = observation.context_names, [], 0.0
        for offset, context, slot, row in zip(*(a[:count].tolist() for a in arrays), strict=True):
            losses = {arm: loss for arm, loss in zip(arms, row, strict=True) if loss == loss}
            labels.append((offset, arms[slot], losses, names[context]))
            total_loss += row[slot]
        recorder.record_labels(_TIMESTAMP, stratum, labels, self._group)
        self._metrics.count_labels(count)

        # A live ledger has only the labelled steps.
        before = self._recorded_ledger
        after = replace(ledger, steps=before.steps + int(count), loss=before.loss + total_loss)
        recorder.record_ledger(_TIMESTAMP, before, after, stratum is not None)
        self._recorded_ledger = after
