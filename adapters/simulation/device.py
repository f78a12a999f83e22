"""The lease lifecycle of one simulated device, for either kind of app."""

from sys import maxsize
from typing import Any

from armful.adapters.simulation.kernel import Kernel, SimulatedLease
from armful.adapters.simulation.label_schedule import LabelSchedule
from armful.adapters.simulation.savings_meter import SavingsMeter
from armful.engine.core.fleet import FleetStatistics
from armful.engine.core.ledger import Ledger
from armful.engine.core.policy import Now
from armful.engine.sessions.learner import Learner, derive_lease_seed


class DeviceSimulator:
    """Runs one lease at a time, so that a caller can interleave devices or alter a step."""

    def __init__(
        self,
        kernel: Kernel,
        learner: Learner[Any, Any],
        schedule: LabelSchedule,
        group: str = "",
        meter: SavingsMeter | None = None,
    ) -> None:
        """`meter` adds the holdout and the metrics of a hosting app that has a default arm."""
        self.kernel, self.learner = kernel, learner
        self.ledger = Ledger()
        """The cost of every step so far, labelled or not."""
        self.step = self.decision_id = 0
        self._schedule, self._group, self._meter = schedule, group, meter

    def advance_lease(
        self, fleet: FleetStatistics | None = None, end: int = maxsize
    ) -> SimulatedLease:
        """Deliver the due labels, decide with `fleet`, and serve until step `end` at the latest."""
        self.deliver_labels()
        problem: Any = self.learner.problem
        decision = self.learner.decide(self.get_now(fleet))
        if meter := self._meter:
            decision = meter.apply_holdout(decision, problem, self.step)
        steps = decision.steps if self.step + decision.steps < end else end - self.step
        if label_limit := getattr(decision, "label_limit", None):
            steps = self.kernel.sampling.count_steps_until_labels(self.step, steps, label_limit)
        lease = self.run_lease(decision, steps)
        if meter:
            meter.record_lease(lease, problem, self.ledger)
        return lease

    def deliver_labels(self) -> None:
        """Pass the labels that are due to the policy. Call this once before each decision."""
        self._observe(self._schedule.take_due(self.step, self.learner.policy.max_open_leases))

    def get_now(self, fleet: FleetStatistics | None = None) -> Now:
        """Return the policy's input for the next decision."""
        return Now(self.step, self.kernel.hosted, fleet, self._group)

    def run_lease(self, decision: Any, steps: int | None = None) -> SimulatedLease:
        """Follow the validated `decision` for `steps` steps, by default its own number."""
        self.decision_id += 1
        steps = decision.steps if steps is None else steps
        seed = derive_lease_seed(self.learner.seed, self.decision_id)
        lease = self.kernel.run_lease(decision, self.step, steps, seed, self.ledger)
        self._schedule.add_lease(lease.observation, steps)
        self.step += steps
        return lease

    def change_problem(self, problem: Any, trace: Any = None) -> None:
        """Close the open leases and adapt the policy to `problem`, on `trace` if one is given."""
        change = problem.get_arm_change(self.learner.problem)
        self.deliver_labels()
        self._observe(self._schedule.close_leases(change, problem))
        self.learner.adapt(problem, change)
        self.kernel.set_problem(problem, change, trace)

    def _observe(self, observations: list[Any]) -> None:
        for observation in observations:
            if self._meter:
                self._meter.observe(observation)
            self.learner.observe(observation)
