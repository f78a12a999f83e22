"""The `CheckEnvironment` of staged apps."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from armful.adapters.checks.case import TABLE_STEPS, Case, CyclicRows
from armful.adapters.simulation.staged_kernel import StagedKernel
from armful.adapters.traces.staged import StagedTrace
from armful.engine.core.arrays import Ints
from armful.engine.core.policy import Needs
from armful.engine.staged.app import StagedApp
from armful.engine.staged.plan import Plan
from armful.engine.staged.problem import StagedProblem

_FEEDBACKS = ("sure", "unsure")


def _make_app(action_count: int, stages: int, **settings: Any) -> StagedApp:
    spends = {f"action{action}": action + 1.0 for action in range(action_count)}
    return StagedApp(actions=spends, stages=stages, **settings)


class StagedEnvironment:
    unit: ClassVar[str] = "action"

    def list_boundary_apps(self, needs: Needs) -> list[StagedApp]:
        costs: list[dict[str, Any]] = [
            {},
            {"cost_weight": 0.02, "budget": 4.0},
            {"cost_weight": 1e6},
            {"budget": 1.0},
        ]
        sizes = [(1, 1), (2, 1), (2, 2), (3, 3), (6, 2)]
        return [_make_app(*size, **settings) for size in sizes for settings in costs]

    def list_typical_apps(self, needs: Needs) -> list[StagedApp]:
        return [_make_app(3, 2, cost_weight=0.01)]

    def list_changed_apps(self, app: StagedApp) -> list[StagedApp]:
        count = len(app.actions)
        return [
            replace(app, actions={**app.actions, f"action{count}": count + 1.0}),
            replace(app, actions=dict(list(app.actions.items())[1:])),
            replace(app, actions=dict(zip(app.actions, range(count, 0, -1), strict=True))),
            replace(app, stages=count),
            replace(app, stages=1),
            replace(app, budget=2.0),
        ]

    def list_simpler_apps(self, app: StagedApp) -> Iterator[StagedApp]:
        if len(app.actions) > 1:
            yield replace(app, actions=dict(list(app.actions.items())[:-1]))
        yield replace(app, stages=max(1, app.build_problem().stages - 1))
        yield replace(app, budget=None)
        yield replace(app, cost_weight=0.0)

    def set_horizon(self, app: StagedApp, steps: int) -> StagedApp:
        return app

    def list_arm_names(self, app: StagedApp) -> Sequence[str]:
        return app.build_problem().actions

    def describe_app(self, app: StagedApp) -> str:
        spends = ", ".join(f"{action} = {spend:g}" for action, spend in app.actions.items())
        budget = "no budget" if app.budget is None else f"budget {app.budget:g}"
        stages = app.build_problem().stages
        return f"{spends}; stages {stages}; {budget}; cost weight {app.cost_weight:g}"

    def build_problem(self, app: StagedApp, case: Case) -> StagedProblem:
        return app.build_problem()

    def generate_trace(
        self, case: Case, problem: StagedProblem, rng: Generator
    ) -> tuple[StagedTrace, Ints]:
        actions, column_count = problem.actions, len(problem.actions) + 1
        codes = rng.integers(len(_FEEDBACKS), size=(TABLE_STEPS, column_count), dtype=np.uint8)
        feedbacks: Any = CyclicRows(codes)
        losses: Any = CyclicRows(case.losses.generate_table(actions, rng))
        best = actions.index(case.losses.best) if case.losses.best in actions else -1
        trace = StagedTrace(feedbacks, [_FEEDBACKS] * column_count, losses)
        return trace, np.full(TABLE_STEPS, best)

    def create_kernel(self, case: Case, trace: StagedTrace, problem: StagedProblem) -> StagedKernel:
        return StagedKernel(trace, problem)

    def create_override_decision(
        self, problem: StagedProblem, previous: Plan | None, rng: Generator
    ) -> Plan | None:
        if previous is None:
            return None
        return Plan([replace(rule, explore={}) for rule in previous.rules], previous.steps)
