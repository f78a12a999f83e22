"""The policy under test, and the search for the smallest case that it fails."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from armful.adapters.checks.case import Case
from armful.adapters.checks.environment import CheckEnvironment, get_environment
from armful.adapters.checks.progress import Progress
from armful.adapters.checks.results import Failure
from armful.adapters.checks.run import CaseDeclinedError, CheckRun, Mode
from armful.adapters.checks.state_statistics import StateStatistics, measure_state
from armful.adapters.policies.lookup import find_policy, get_policy_name
from armful.adapters.policies.tracebacks import format_plugin_error, make_package_matcher
from armful.engine.core.fleet_aggregator import FleetAggregator
from armful.engine.sessions.learner import PolicyType

_SAMPLE_INTERVAL_FACTOR = 1.2


class PropertyViolationError(Exception):
    """A property does not hold. `fix` replaces the check's general advice, if it is given."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.fix = fix


class StateSample(NamedTuple):
    decision_count: int
    step: int
    attributes: dict[str, StateStatistics]


class _FailingCase(NamedTuple):
    case: Case
    error_type: type
    failure: Failure


Property = Callable[["Subject", Case], None]
"""Raises if the policy fails the case."""


@dataclass
class Subject:
    """A policy, given by name or as a class, and the options of its checks."""

    reference: str | PolicyType
    params: Mapping[str, Any]
    effort: int = 1
    state_files: Sequence[Path] = ()
    progress: Progress = field(default_factory=Progress)
    passed_case_count: int = 0
    decline_reason: str = ""
    learning_steps: int = 0
    """The longest run that the policy needed to find the best arm, in the latest search."""
    _state_samples: dict[str, list[StateSample]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return get_policy_name(self.reference)

    @property
    def policy(self) -> PolicyType:
        return find_policy(self.reference) if isinstance(self.reference, str) else self.reference

    @cached_property
    def environment(self) -> CheckEnvironment:
        return get_environment(self.policy)

    def configure_app(self, app: Any) -> Any:
        """Return `app` with the policy and its parameters, or None for None."""
        return app and replace(app, policy=self.name, params=dict(self.params))

    def list_typical_apps(self) -> list[Any]:
        """Return the environment's typical apps that meet the policy's needs."""
        return self.environment.list_typical_apps(self.policy.needs)

    def create_run(self, case: Case, mode: Mode = "replay", device: str = "check") -> CheckRun:
        """Start the policy on `case`, after running the case's other devices."""
        peers = None if case.peer_losses is None else self._run_peers(case)
        app, next_app = self.configure_app(case.app), self.configure_app(case.next_app)
        case, on_decision = replace(case, app=app, next_app=next_app), self.progress.start_decision
        return CheckRun(self.policy, self.environment, case, mode, device, peers, on_decision)

    def sample_state(self, case: Case) -> list[StateSample]:
        """Measure the state at geometric intervals. Cached, since two checks share long runs."""
        if (key := repr(case)) not in self._state_samples:
            run, samples = self.create_run(case), list[StateSample]()
            simulator = run.simulator

            def take_sample() -> StateSample:
                attributes = measure_state(run.learner.policy)
                return StateSample(simulator.decision_id, simulator.step, attributes)

            for _ in run:
                previous_count = samples[-1].decision_count if samples else 0
                if simulator.decision_id >= _SAMPLE_INTERVAL_FACTOR * previous_count:
                    samples.append(take_sample())
            self._state_samples[key] = [*samples, take_sample()]
        return self._state_samples[key]

    def find_failure(self, verify: Property, cases: Iterable[Case]) -> Failure | None:
        """Run `cases` until one fails, then shrink it while it fails with the same error type."""
        self.passed_case_count = self.learning_steps = 0
        smallest = None
        failures = self._find_failing_cases(verify, cases)
        while failing := next(failures, None):
            if smallest is None or failing.error_type is smallest.error_type:
                smallest = failing
                failures = self._find_failing_cases(verify, self._shrink_case(failing.case))
        return smallest.failure if smallest else None

    def _run_peers(self, case: Case) -> FleetAggregator:
        """The peers list the arms in other orders, and one lacks an arm."""
        assert case.peer_losses
        aggregator = FleetAggregator()
        apps = [case.app, *self.environment.list_changed_apps(case.app)[1:3]]
        for index, app in enumerate(apps, 1):
            peer_case = Case(replace(app, seed=app.seed + index), case.peer_losses, 4000, 8, 200)
            run = self.create_run(replace(peer_case, contexts=case.contexts), device=f"peer{index}")
            aggregator.update(None, run.finish().learner.get_contribution())
        return aggregator

    def _find_failing_cases(
        self, verify: Property, cases: Iterable[Case]
    ) -> Iterator[_FailingCase]:
        for case in cases:
            self.progress.start_case(description := self._describe_case(case))
            try:
                verify(self, case)
            except CaseDeclinedError as reason:
                self.decline_reason = str(reason)
            except PropertyViolationError as error:
                yield _FailingCase(case, type(error), Failure(description, str(error), error.fix))
            except (Exception, SystemExit) as error:
                text = format_plugin_error(error, make_package_matcher(self.policy.__module__))
                message = f"{self.progress.describe_position()}: {text}"
                yield _FailingCase(case, type(error), Failure(description, message, "", text))
            else:
                self.passed_case_count += 1

    def _shrink_case(self, case: Case) -> Iterator[Case]:
        if not case.can_shrink:
            return
        candidates = [
            replace(case, next_app=None),
            replace(case, irregular_labels=False),
            replace(case, served_only=False),
            replace(case, peer_copies=1),
        ]
        if not (case.next_app or case.peer_losses):
            simpler_apps = self.environment.list_simpler_apps(case.app)
            candidates += [replace(case, app=app) for app in simpler_apps]
        for candidate in candidates:
            names = ["", *self.environment.list_arm_names(candidate.app)]
            if candidate != case and case.losses.best in names:
                yield candidate

    def _describe_case(self, case: Case) -> str:
        describe_app = self.environment.describe_app
        text = "; ".join([describe_app(case.app), *case.list_conditions()])
        return f"{text}. Then: {describe_app(case.next_app)}" if case.next_app else text
