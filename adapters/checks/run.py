"""Running a policy on one case, on replay's `DeviceSimulator`."""

import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, Self

import numpy as np
from msgspec.structs import replace

from armful.adapters.checks.case import TABLE_STEPS, Case
from armful.adapters.checks.environment import CheckEnvironment
from armful.adapters.checks.label_schedules import create_label_schedule
from armful.adapters.simulation.device import DeviceSimulator
from armful.engine.core.fleet import FleetStatistics
from armful.engine.core.fleet_aggregator import FleetAggregator
from armful.engine.protocol.errors import ArmfulError
from armful.engine.sessions.learner import Learner, PolicyType

Mode = Literal["replay", "inspect", "live"]
"""`inspect` adds a live engine's calls of `explain`, `caveat` and `get_fleet_statistics` to each
decision. `live` also restores and saves the state around it."""

_OVERRIDE_PROBABILITY = 0.05
_SHORTENING_PROBABILITY = 0.05
_INITIAL_OVERRIDE_COUNT = 4  # enough for an observation to precede the first decision


class CaseDeclinedError(Exception):
    """The policy's `needs` or its `start` rejected the case, which is not a failure."""


class CheckRun:
    """Iterating over a run executes it, and yields each decision without its note."""

    def __init__(
        self,
        policy: PolicyType,
        environment: CheckEnvironment,
        case: Case,
        mode: Mode = "replay",
        device: str = "check",
        peers: FleetAggregator | None = None,
        on_decision: Callable[[int, int], None] = lambda number, step: None,
    ) -> None:
        """`on_decision` is called before each decision, with its number and the step count."""
        self._policy, self._environment, self.case = policy, environment, case
        self._mode, self._device, self._peers = mode, device, peers
        self._on_decision = on_decision
        self._rng = np.random.default_rng(case.app.seed)
        learner = self._start_learner(case.app)
        trace, self._best_columns = environment.generate_trace(case, learner.problem, self._rng)
        kernel = environment.create_kernel(case, trace, learner.problem)
        group = "" if peers is None else "group0"
        self.simulator = DeviceSimulator(
            kernel, learner, create_label_schedule(case, self._rng), group
        )
        self.saved_state = b""
        self.last_lease: Any = None
        self.live_seconds = 0.0
        """The CPU time of restoring, observing, deciding and saving, in `live` mode."""
        self.best_counts: list[tuple[int, int]] = []
        """For each lease under the latest app, its steps and those that the best arm served."""

    @property
    def learner(self) -> Learner[Any, Any]:
        return self.simulator.learner

    def __iter__(self) -> Iterator[Any]:
        yield from self._run_leases()
        if self.case.next_app:
            self._change_app(self.case.next_app)
            yield from self._run_leases()

    def finish(self) -> Self:
        """Execute the run."""
        for _ in self:
            pass
        return self

    def compute_best_fraction(self) -> float:
        """Return the fraction of the second half of the steps that the best arm served."""
        steps, best_counts = np.array(self.best_counts).T
        is_late = steps.cumsum() > steps.sum() / 2
        return float(best_counts[is_late].sum() / steps[is_late].sum())

    def get_fleet(self) -> FleetStatistics | None:
        """Return the peers' statistics for the current problem."""
        if self._peers is None or not self._peers.device_count:
            return None
        fleet = self._peers.get_statistics(self.learner.problem.arm_keys)
        copies = self.case.peer_copies
        return FleetStatistics(
            {key: copies * totals for key, totals in fleet.totals.items()},
            {key: copies * counts for key, counts in fleet.counts.items()},
            copies * fleet.device_count,
        )

    def restore_learner(self, saved_state: bytes) -> Learner[Any, Any]:
        """Return a new learner for the current problem, from `saved_state`."""
        problem = self.learner.problem
        return Learner(self._policy, self.case.app, problem, self._device, saved_state)

    def run_lease(self, decision: Any) -> None:
        """Follow `decision`, and count the steps that the best arm served."""
        simulator, rng, steps = self.simulator, self._rng, decision.steps
        if label_limit := getattr(decision, "label_limit", None):
            sampling = simulator.kernel.sampling
            steps = sampling.count_steps_until_labels(simulator.step, steps, label_limit)
        if self.case.irregular_labels:
            is_shortened = rng.random() < _SHORTENING_PROBABILITY
            steps = int(1 + rng.integers(steps) if is_shortened else steps + rng.integers(3))
        lease = self.last_lease = simulator.run_lease(decision, steps)
        if self.case.must_learn:
            best = self._best_columns.take(np.arange(lease.start, simulator.step) % TABLE_STEPS)
            self.best_counts.append((steps, int(np.count_nonzero(lease.served == best))))

    def _start_learner(self, app: Any) -> Learner[Any, Any]:
        self._on_decision(0, 0)
        try:
            problem = self._environment.build_problem(app, self.case)
            learner: Learner[Any, Any] = Learner(self._policy, app, problem, self._device)
        except ArmfulError as error:
            raise CaseDeclinedError(str(error)) from None
        if self._mode != "replay":
            learner.policy.caveat()
        return learner

    def _run_leases(self) -> Iterator[Any]:
        case, simulator = self.case, self.simulator
        end = simulator.step + case.steps
        for count in range(case.max_decisions):
            if count >= case.min_decisions and simulator.step >= end:
                break
            self._on_decision(simulator.decision_id + 1, simulator.step)
            decision = self._decide_with_restore() if self._mode == "live" else self._decide()
            self.run_lease(decision)
            yield decision if decision.note is None else replace(decision, note=None)

    def _decide(self) -> Any:
        simulator, learner, decision = self.simulator, self.learner, None
        simulator.deliver_labels()
        # An operator may pin a device before its policy's first decision.
        if self.case.irregular_labels and (
            simulator.decision_id < _INITIAL_OVERRIDE_COUNT
            or self._rng.random() < _OVERRIDE_PROBABILITY
        ):
            previous = self.last_lease and self.last_lease.decision
            environment = self._environment
            decision = environment.create_override_decision(learner.problem, previous, self._rng)
        decision = decision or learner.decide(simulator.get_now(self.get_fleet()))
        if self._mode != "replay":
            learner.policy.explain()
            learner.policy.caveat()
            learner.get_contribution()
        return decision

    def _decide_with_restore(self) -> Any:
        start_time = time.process_time()
        self._restore_state()
        decision, learner = self._decide(), self.learner
        if decision.note is not None:
            note = learner.decode_note(learner.encode_note(decision.note))
            decision = replace(decision, note=note)
        self.saved_state = learner.save()
        self.live_seconds += time.process_time() - start_time
        return decision

    def _restore_state(self) -> None:
        if self.saved_state:
            self.simulator.learner = self.restore_learner(self.saved_state)

    def _change_app(self, app: Any) -> None:
        problem = self._start_learner(app).problem  # an engine rejects an app that is declined
        self._on_decision(self.simulator.decision_id + 1, self.simulator.step)
        self._restore_state()
        trace, self._best_columns = self._environment.generate_trace(self.case, problem, self._rng)
        self.simulator.change_problem(problem, trace)
        self.saved_state = self.saved_state and self.learner.save()
        self.last_lease, self.best_counts = None, []
