"""The unit of work: one policy, with one setting and one seed, over every device of a trace."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from armful.adapters.experiments.step_log import StepLog
from armful.adapters.experiments.time_series import ReplayTimeSeries, TimeSeriesRecorder
from armful.adapters.policies.lookup import find_policy, is_file_policy, resolve_policy_path
from armful.adapters.simulation.settings import DEFAULT_DEVICE, SimulationSettings
from armful.adapters.traces.recording import Recording
from armful.engine.core.arrays import Floats
from armful.engine.hosting.app import HostingApp
from armful.engine.sessions.learner import PolicyType

FIGURES = ("loss", "switches", "switching_cost", "feedback_requests", "requesting_cost", "cost")

Advance = Callable[[int], None]
"""A progress callback, which receives each further number of completed steps."""


@dataclass(frozen=True)
class Job:
    app: HostingApp
    policy: PolicyType | None
    """A class that the caller passed in. If None, `app.policy` names it."""
    working_directory: Path
    """The caller's, which may differ from a worker's."""
    device: str | None
    """The id of the device in a trace that names none."""
    settings: SimulationSettings
    record: bool
    """Whether to record the time series."""

    def get_policy_class(self) -> PolicyType:
        """Return the policy, with a relative file name resolved as the caller would."""
        name = self.app.policy
        if not self.policy and is_file_policy(name):
            resolved = resolve_policy_path(name, self.working_directory)
            # A worker on another machine may have the file only in its own working directory.
            if Path(resolved.rpartition(":")[0]).exists():
                name = resolved
        return self.policy or find_policy(name)


@dataclass(frozen=True)
class Run:
    figures: Floats
    """A row per device and a column for each of FIGURES."""
    time_series: ReplayTimeSeries | None
    estimated_savings: tuple[float, float] | None = None
    """The estimate and the half-width of its 95% interval, if the labels support one."""


def run_job(
    job: Job, recording: Recording, advance: Advance | None = None, log: TextIO | None = None
) -> Run:
    """Replay `recording`. `advance` receives the progress, and `log` a line per step."""
    # These load Numba, which a caller whose jobs all run in other processes does not need.
    from armful.adapters.simulation.fleet import replay_fleet
    from armful.adapters.simulation.hosting import find_best_fixed_arm

    app, arms = job.app, recording.arms
    traces = {id_ or job.device or DEFAULT_DEVICE: each for id_, each in recording.traces.items()}
    callbacks: list[Callable[[str, Any], None]] = []
    recorder = None
    if job.record:
        max_steps = max(map(len, traces.values()))
        recorder = TimeSeriesRecorder(arms, max_steps, app.feedback_cost or 0.0)
        for device, trace in traces.items():
            best_arm, _ = find_best_fixed_arm(trace, app)
            recorder.add_device(device, trace, arms.index(best_arm), app.get_switch_cost(best_arm))
        callbacks.append(recorder.record_lease)
    if log:
        callbacks.append(StepLog(log, arms, names_devices=len(traces) > 1).record_lease)
    if advance:
        callbacks.append(lambda _, lease: advance(lease.steps))

    def on_lease(device: str, lease: Any) -> None:
        for callback in callbacks:
            callback(device, lease)

    policy = job.get_policy_class()
    result = replay_fleet(traces, app, policy, job.settings, on_lease if callbacks else None)
    figures = [[getattr(ledger, name) for name in FIGURES] for ledger in result.ledgers.values()]
    savings, estimated_savings = result.savings, None
    if savings and savings.estimate is not None and savings.ci95 is not None:
        estimated_savings = savings.estimate, savings.ci95
    time_series = recorder.build_time_series() if recorder else None
    return Run(np.array(figures, np.float64), time_series, estimated_savings)
