"""The experiments in section 5 of the Power-of-2-Arms paper, with `auto` beside its policies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from armful.adapters.experiments.progress import show_progress
from armful.adapters.policies.lookup import find_policy
from armful.adapters.traces.synthetic import generate_trace
from armful.adapters.traces.trace import Trace
from armful.engine.core.arrays import Floats
from armful.engine.hosting.app import HostingApp

FEEDBACK_COST = 1.0
TRACE_TITLES = {
    "ds": "DS over MHM",
    "counter-1": "Counter-example 1",
    "counter-2": "Counter-example 2",
    "counter-3": "Counter-example 3",
}


class PolicySetting(NamedTuple):
    policy: str
    capacity: int

    def __str__(self) -> str:
        return f"{self.policy}, M={self.capacity}"


EXP3, ROCF, AUTO_1 = PolicySetting("exp3", 1), PolicySetting("rocf", 1), PolicySetting("auto", 1)
ROW_2, ROW_3, AUTO_2 = PolicySetting("row", 2), PolicySetting("row", 3), PolicySetting("auto", 2)


@dataclass(frozen=True)
class Point:
    """One position on a figure's horizontal axis."""

    trace: str
    steps: int
    arms: int
    switch_cost: float
    policies: tuple[PolicySetting, ...]

    def compute_regrets(self, seed: int) -> list[float]:
        """Return each policy's regret. `seed` also draws the trace, which is random."""
        costs = {"switch_cost": self.switch_cost, "feedback_cost": FEEDBACK_COST}
        trace = generate_trace(self.trace, self.steps, self.arms, seed=seed, **costs)
        return [compute_regret(trace, setting, self.switch_cost, seed) for setting in self.policies]


@dataclass(frozen=True)
class Experiment:
    figure: int
    axis: Literal["arms", "steps"]
    points: Sequence[Point]


Regrets = dict[Point, Floats]
"""For each point, a row per seed and a column per policy."""


def build_experiments(*, quick: bool = False) -> list[Experiment]:
    """Return the experiments of figures 2 to 4. With `quick`, they stop at 100,000 steps."""
    lengths = [round(10 ** (half / 2)) for half in range(8, 11 if quick else 14)]
    arm_points = [
        Point("ds", 10**5 if quick else 10**6, 2**power, 10.0, (EXP3, ROCF, AUTO_1))
        for power in range(1, 10)
    ]

    def build_step_points(switch_cost: float) -> list[Point]:
        policies = (EXP3, ROCF, ROW_2, ROW_3, AUTO_1, AUTO_2)
        return [
            Point(trace, t, 4, switch_cost, policies) for trace in TRACE_TITLES for t in lengths
        ]

    return [
        Experiment(2, "arms", arm_points),
        Experiment(3, "steps", build_step_points(1.0)),
        Experiment(4, "steps", build_step_points(0.1)),
    ]


def measure_regrets(points: Sequence[Point], seeds: int, workers: int | None = None) -> Regrets:
    """Return the regrets at `points` for `seeds` seeds. They do not depend on `workers`."""
    from joblib import Parallel, delayed

    # Longest first, so that no worker is left with a long job at the end.
    ordered = sorted(points, key=lambda point: -point.steps)
    jobs = [(point, seed) for point in ordered for seed in range(seeds)]
    parallel = Parallel(workers or -1, return_as="generator", batch_size=1)
    regrets = {point: np.empty((seeds, len(point.policies))) for point in points}
    with show_progress(sum(point.steps for point, _ in jobs)) as advance:
        results = parallel(delayed(point.compute_regrets)(seed) for point, seed in jobs)
        for (point, seed), result in zip(jobs, results, strict=True):
            regrets[point][seed] = result
            if advance:
                advance(point.steps)
    return regrets


def compute_regret(trace: Trace, setting: PolicySetting, switch_cost: float, seed: int) -> float:
    # This imports Numba, which the process that only dispatches jobs does not need.
    from armful.adapters.simulation.hosting import find_best_fixed_arm, replay_hosting

    app = HostingApp(
        arms=trace.arms,
        policy=setting.policy,
        capacity=setting.capacity,
        switch_cost=switch_cost,
        feedback_cost=FEEDBACK_COST,
        seed=seed,
    )
    return (
        replay_hosting(trace, app, find_policy(app.policy)).cost
        - find_best_fixed_arm(trace, app)[1]
    )
