"""The `CheckEnvironment` of hosting apps."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, cast

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from armful.adapters.checks.case import TABLE_STEPS, Case, CyclicRows
from armful.adapters.simulation.hosting_kernel import HostingKernel
from armful.adapters.simulation.label_sampling import LabelSampling
from armful.adapters.traces.trace import Trace
from armful.engine.core.arrays import Ints
from armful.engine.core.policy import Needs
from armful.engine.hosting.app import HostingApp
from armful.engine.hosting.decision import Decision
from armful.engine.hosting.problem import Problem

_OVERRIDE_STEPS = 20


def _make_app(arm_count: int, capacity: int, **settings: Any) -> HostingApp:
    names = tuple(f"arm{arm}" for arm in range(arm_count))
    return HostingApp(arms=names, capacity=capacity, **settings)


class HostingEnvironment:
    unit: ClassVar[str] = "arm"

    def list_boundary_apps(self, needs: Needs) -> list[HostingApp]:
        extra_counts = [(0, 0), (0, 1), (1, 0), (1, 1), (3, 0), (3, 1), (6, 2), (63, 1)]
        costs: list[dict[str, Any]] = [
            {},
            {"feedback_cost": 1.0, "horizon": 2000},
            {"switch_cost": 0.0, "feedback_cost": 0.0},
            {"switch_cost": 1e6, "feedback_cost": 1e6, "horizon": 10**9},
            {"switch_cost": 0.01, "feedback_cost": 100.0, "horizon": 1},
        ]
        return [
            _make_app(needs.capacity + extra_arms, needs.capacity + extra_slots, **settings)
            for extra_arms, extra_slots in extra_counts
            for settings in costs
        ]

    def list_typical_apps(self, needs: Needs) -> list[HostingApp]:
        capacities = sorted({needs.capacity, max(2, needs.capacity)})
        return [_make_app(2 * capacity + 2, capacity, feedback_cost=1.0) for capacity in capacities]

    def list_changed_apps(self, app: HostingApp) -> list[HostingApp]:
        return [
            replace(app, arms=(*app.arms, f"arm{len(app.arms)}")),
            replace(app, arms=app.arms[1:]),
            replace(app, arms=app.arms[::-1], switch_cost=3.0),
            replace(app, capacity=app.capacity + 1),
            replace(app, capacity=1),
            replace(app, feedback_cost=None),
        ]

    def list_simpler_apps(self, app: HostingApp) -> Iterator[HostingApp]:
        if app.default_arm or app.fallback_arm:
            yield replace(app, default_arm=None)
            yield replace(app, fallback_arm=None)
        else:
            for arm_count in sorted({len(app.arms) // 2, len(app.arms) - 1} - {0}):
                yield replace(app, arms=app.arms[:arm_count])
        yield replace(app, capacity=max(1, app.capacity - 1))
        yield replace(app, feedback_cost=None)
        yield replace(app, switch_cost=1.0)
        yield replace(app, horizon=None)

    def set_horizon(self, app: HostingApp, steps: int) -> HostingApp:
        return replace(app, horizon=steps)

    def list_arm_names(self, app: HostingApp) -> Sequence[str]:
        return list(app.arms_by_name)

    def describe_app(self, app: HostingApp) -> str:
        problem = app.build_problem()
        first, *others = problem.arms
        sizes = [f"{arm.size_mb:g}" for arm in app.arms_by_name.values() if arm.size_mb]
        parts = [
            f"{len(problem.arms)} arms ({first} to {others[-1]})" if others else "1 arm",
            f"capacity {problem.capacity}",
            f"switch cost {app.switch_cost:g}",
            problem.feedback_cost is not None and f"feedback cost {problem.feedback_cost:g}",
            problem.horizon and f"horizon {problem.horizon:,}",
            sizes and f"size_mb {', '.join(sizes)}",
            app.default_arm and f"default arm {app.default_arm}",
            app.fallback_arm and f"fallback arm {app.fallback_arm}",
        ]
        return "; ".join(str(part) for part in parts if part)

    def build_problem(self, app: HostingApp, case: Case) -> Problem:
        return app.build_problem(memory_mb=case.memory_mb)

    def generate_trace(self, case: Case, problem: Problem, rng: Generator) -> tuple[Trace, Ints]:
        arms, table = problem.arms, case.losses.generate_table(problem.arms, rng)
        best = np.full(TABLE_STEPS, problem.arm_indices.get(case.losses.best, -1))
        if len(case.contexts) == 1:
            return Trace(arms, CyclicRows(table)), best
        contexts = rng.integers(len(case.contexts), size=TABLE_STEPS)
        if case.context_shift:
            columns = (np.arange(len(arms)) - contexts[:, None]) % len(arms)
            table, best = np.take_along_axis(table, columns, axis=1), (best + contexts) % len(arms)
        return Trace(arms, CyclicRows(table), cast(Any, CyclicRows(contexts)), case.contexts), best

    def create_kernel(self, case: Case, trace: Trace, problem: Problem) -> HostingKernel:
        sampling = LabelSampling(delay=case.label_delay)
        return HostingKernel(trace, problem, sampling, not case.served_only, TABLE_STEPS)

    def create_override_decision(
        self, problem: Problem, previous: Decision | None, rng: Generator
    ) -> Decision:
        arms = rng.permutation(len(problem.arms))[: rng.integers(problem.capacity) + 1]
        return problem.validate_decision(Decision(arms.tolist(), _OVERRIDE_STEPS))
