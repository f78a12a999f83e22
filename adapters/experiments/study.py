"""Running cases over the seeds of one trace, and collecting what each cost."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
from msgspec import structs

from armful.adapters.experiments.intervals import compute_mean_margin
from armful.adapters.experiments.job import FIGURES, Job, Run
from armful.adapters.experiments.progress import show_progress
from armful.adapters.experiments.settings import RunOptions
from armful.adapters.experiments.time_series import ReplayTimeSeries
from armful.adapters.experiments.workers import run_jobs
from armful.adapters.simulation.settings import SimulationSettings
from armful.adapters.traces.recording import Recording
from armful.engine.core.arrays import Floats
from armful.engine.hosting.app import HostingApp
from armful.engine.hosting.problem import Problem
from armful.engine.sessions.learner import Learner, PolicyType


@dataclass(frozen=True)
class Case:
    """One policy with one setting."""

    app: HostingApp
    policy: PolicyType | None = None
    memory_mb: float | None = None

    @property
    def label(self) -> str:
        params = " ".join(f"{key}={value}" for key, value in self.app.params.items())
        return f"{self.app.policy} {params}".strip()

    @property
    def costs(self) -> tuple[float, float | None]:
        return self.app.switch_cost, self.app.feedback_cost

    @property
    def setting(self) -> dict[str, float | None]:
        """The values that a sweep can vary, by argument name."""
        app, memory = self.app, {} if self.memory_mb is None else {"memory_mb": self.memory_mb}
        costs = {"switch_cost": app.switch_cost, "feedback_cost": app.feedback_cost}
        return {"capacity": app.capacity, **costs, **memory}


class Baseline(NamedTuple):
    """An arm that serves every step, and its cost with one download on each device."""

    arm: str
    cost: float


@dataclass(frozen=True)
class Outcome:
    """What one case cost, over all seeds."""

    case: Case
    figures: Floats
    """By seed, device and name in FIGURES."""
    steps: int
    best_by_device: Sequence[Baseline]
    best_single: Baseline
    """The best arm for the whole fleet, among those that fit in memory."""
    default: Baseline | None
    estimated_savings: tuple[float, float] | None
    """The estimate and its 95% margin, as means over the seeds that had enough evidence."""
    time_series: ReplayTimeSeries | None

    @property
    def best_cost(self) -> float:
        return sum(best.cost for best in self.best_by_device)

    @property
    def best_arm(self) -> str:
        """In a fleet, the arm that is best on the most devices."""
        return Counter(best.arm for best in self.best_by_device).most_common(1)[0][0]

    def get_totals(self, figure: str) -> Floats:
        """Return the fleet's total of `figure` for each seed."""
        totals: Floats = self.figures[:, :, FIGURES.index(figure)].sum(axis=1)
        return totals

    def get_mean(self, figure: str) -> float:
        return float(self.get_totals(figure).mean())

    @property
    def cost(self) -> float:
        return self.get_mean("cost")

    @property
    def regret(self) -> float:
        return self.cost - self.best_cost

    @property
    def margin(self) -> float | None:
        """Half the width of the 95% interval of the cost, and so of the regret."""
        return compute_mean_margin(self.get_totals("cost"))

    def summarize(self) -> dict[str, Any]:
        """Return the fields of the JSON output."""
        summary = {
            "steps": self.steps,
            **{figure: self.get_mean(figure) for figure in FIGURES},
            "best_arm": self.best_arm,
            "best_cost": self.best_cost,
            "regret": self.regret,
            "regret_ci95": self.margin,
            "seeds": len(self.figures),
            "best_single_arm": self.best_single.arm,
            "best_single_cost": self.best_single.cost,
            "excess_cost": self.cost - self.best_single.cost,
        }
        if self.default:
            estimate, margin = self.estimated_savings or (None, None)
            summary.update(
                default_arm=self.default.arm,
                default_cost=self.default.cost,
                savings=self.default.cost - self.cost,
                estimated_savings=estimate,
                estimated_savings_ci95=margin,
            )
        return summary


@dataclass(frozen=True)
class Study:
    """A trace, and the options that all of its cases share."""

    recording: Recording
    options: RunOptions
    shows_progress: bool = False
    working_directory: Path = field(default_factory=Path.cwd)

    def get_warning(self, case: Case) -> str:
        """Return the policy's warning about `case`, or "". Raises ArmfulError if it cannot run."""
        policy = self._build_job(case).get_policy_class()
        return Learner[Any, Any](policy, case.app, self._build_problem(case), "").policy.caveat()

    def run_cases(
        self, cases: Sequence[Case], *, record: bool = False, log: TextIO | None = None
    ) -> list[Outcome]:
        """Return each case's outcome. `record` keeps time series. The first run writes `log`."""
        seeds = self.options.seeds
        jobs = [self._build_job(case, offset, record) for case in cases for offset in range(seeds)]
        with (
            show_progress(len(jobs) * self.recording.steps, self.shows_progress) as advance,
            closing(run_jobs(jobs, self.recording, self.options, advance, log)) as runs,
        ):
            outcomes = [self._build_outcome(case, islice(runs, seeds)) for case in cases]
            next(runs, None)  # lets the workers exit, where closing would cancel them
        return outcomes

    def record_time_series(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Return `outcomes` with time series. Replay is deterministic, so it can run again."""
        if all(outcome.time_series for outcome in outcomes):
            return list(outcomes)
        return self.run_cases([outcome.case for outcome in outcomes], record=True)

    def _build_problem(self, case: Case) -> Problem:
        steps = min(map(len, self.recording.traces.values()))
        return case.app.build_problem(steps=steps, memory_mb=case.memory_mb)

    def _build_job(self, case: Case, seed_offset: int = 0, record: bool = False) -> Job:
        app, options = structs.replace(case.app, seed=case.app.seed + seed_offset), self.options
        settings = SimulationSettings(
            label_delay=options.label_delay,
            label_rate=options.label_rate,
            observe=options.observe,
            memory_mb=case.memory_mb,
        )
        return Job(app, case.policy, self.working_directory, options.device, settings, record)

    def _build_outcome(self, case: Case, runs: Iterable[Run]) -> Outcome:
        figures, estimates, regrets, time_series = [], [], [], None
        for run in runs:
            figures.append(run.figures)
            if run.estimated_savings:
                estimates.append(run.estimated_savings)
            if run.time_series:
                time_series = time_series or run.time_series
                regrets.append(run.time_series.regret)
        app, arms = case.app, self.recording.arms
        costs = np.array([trace.totals for trace in self.recording.traces.values()])
        costs += [app.get_switch_cost(arm) for arm in arms]
        fleet_costs = dict(zip(arms, costs.sum(axis=0).tolist(), strict=True))
        best_arm = min(self._build_problem(case).arms, key=fleet_costs.__getitem__)
        return Outcome(
            case,
            np.stack(figures),
            self.recording.steps,
            [Baseline(arms[row.argmin()], float(row.min())) for row in costs],
            Baseline(best_arm, fleet_costs[best_arm]),
            Baseline(app.default_arm, fleet_costs[app.default_arm]) if app.default_arm else None,
            tuple(np.mean(estimates, axis=0).tolist()) if estimates else None,
            time_series and replace(time_series, regret=np.vstack(regrets)),
        )
