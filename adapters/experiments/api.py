"""`armful.replay` and `armful.compare`. The commands of the same names call these."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, Literal, Unpack

from armful.adapters.common.history import reject_history
from armful.adapters.common.options import format_staged_usage
from armful.adapters.common.outputs import check_outputs, open_text_output
from armful.adapters.experiments import sweep
from armful.adapters.experiments.progress import show_progress
from armful.adapters.experiments.results import Comparison, Replay
from armful.adapters.experiments.settings import (
    RunOptions,
    TraceOptions,
    build_run_options,
    load_base_app,
    override_settings,
    read_trace_for_app,
    to_list,
)
from armful.adapters.experiments.study import Case, Study
from armful.adapters.experiments.sweep import Params
from armful.adapters.traces.files import TraceFile, open_file
from armful.engine.hosting.app import HostingApp
from armful.engine.protocol.errors import ArmfulError
from armful.engine.sessions.learner import PolicyType

FilePath = str | os.PathLike[str]


def replay(
    trace: Any,
    policy: str | PolicyType | None = None,
    *,
    params: Params | None = None,
    capacity: int | None = None,
    switch_cost: float | None = None,
    feedback_cost: float | Literal["none"] | None = None,
    memory_mb: float | None = None,
    label_delay: int = 0,
    label_rate: float = 1.0,
    observe: Literal["hosted", "served"] = "hosted",
    fleet_learning: bool | None = None,
    config: FilePath | None = None,
    app: str | None = None,
    seed: int | None = None,
    seeds: int = 1,
    device: str | None = None,
    horizon: int | Literal["doubling"] | None = None,
    loss_range: tuple[float, float] | None = None,
    log: FilePath | None = None,
    report: FilePath | None = None,
    progress: bool = False,
    **trace_options: Unpack[TraceOptions],
) -> Replay:
    """Run `policy` over `trace`: a path, a steps × arms array or a data frame.

    A setting left as None comes from the `config`'s `app`, or else is the default: policy "auto",
    capacity 2, switch cost 1, no full feedback, seed 0, and losses from 0 to 1. Costs are in units
    of scaled loss. A step has a label with probability `label_rate`, which arrives `label_delay`
    steps later and reveals the losses of the arms that `observe` names. `memory_mb` is each
    device's budget. `trace_options` are `arms`, `ignore`, `rewards`, `loss`, `label_column` and
    the other `*_column` roles, `sheet`, `default_arm`, `arm_switch_costs` and `arm_sizes_mb`.
    """
    check_outputs(map(_get_path, [log, report]), map(_get_path, [trace, config]))
    options = build_run_options(
        seeds=seeds,
        label_delay=label_delay,
        label_rate=label_rate,
        observe=observe,
        memory_mb=memory_mb,
        device=device,
        workers=1,
    )
    settings = override_settings(
        _load_hosting_app(config, app),
        capacity=capacity,
        switch_cost=switch_cost,
        feedback_cost=feedback_cost,
        fleet_learning=fleet_learning,
        seed=seed,
        horizon=horizon,
        loss_range=loss_range,
    )
    cases = [sweep.build_case(settings, policy, params)]
    study, cases = _prepare_study(
        trace, cases, [options.memory_mb], options, progress, trace_options
    )
    warning = study.get_warning(cases[0])
    with open_text_output(Path(log)) if log else nullcontext() as file:
        outcomes = study.run_cases(cases, record=bool(report), log=file)
    result = Replay(study, outcomes, [warning] if warning else [], _get_path(trace))
    if report:
        result.report(report)
    return result


def compare(
    trace: Any,
    policies: Sequence[str | PolicyType] | None = None,
    *,
    params: Mapping[str, Params | Sequence[Params]] | None = None,
    capacity: int | Iterable[int] | None = None,
    switch_cost: float | Iterable[float] | None = None,
    feedback_cost: float | Iterable[float | None] | None = None,
    memory_mb: float | Iterable[float] | None = None,
    label_delay: int = 0,
    label_rate: float = 1.0,
    observe: Literal["hosted", "served"] = "hosted",
    fleet_learning: bool | None = None,
    config: FilePath | None = None,
    app: str | None = None,
    seed: int | None = None,
    seeds: int = 10,
    device: str | None = None,
    horizon: int | Literal["doubling"] | None = None,
    loss_range: tuple[float, float] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    report: FilePath | None = None,
    progress: bool = False,
    **trace_options: Unpack[TraceOptions],
) -> Comparison:
    """Replay each of `policies` at each capacity, cost and memory budget, over several seeds.

    `params` maps a policy's name to its parameters, or to a list of such to try in turn. Without
    a config, capacities 1 and 2 are compared. Other arguments are as in `replay`.
    """
    check_outputs([_get_path(report)], map(_get_path, [trace, config]))
    options = build_run_options(
        seeds=seeds,
        label_delay=label_delay,
        label_rate=label_rate,
        observe=observe,
        device=device,
        workers=workers,
        scheduler=scheduler,
    )
    budgets = [build_run_options(memory_mb=mb).memory_mb for mb in to_list(memory_mb) or [None]]
    settings = override_settings(
        _load_hosting_app(config, app),
        fleet_learning=fleet_learning,
        seed=seed,
        horizon=horizon,
        loss_range=loss_range,
    )
    if policies is None:
        policies = list(dict.fromkeys([settings.policy, *sweep.DEFAULT_POLICIES, *(params or {})]))
    cases = sweep.build_parameter_grid(
        settings,
        to_list(policies),
        params or {},
        options.seeds,
        switch_cost=switch_cost,
        feedback_cost=feedback_cost,
        capacity=(1, 2) if capacity is None and config is None else capacity,
    )
    study, cases = _prepare_study(trace, cases, budgets, options, progress, trace_options)
    cases, notes = sweep.select_runnable(study, cases)
    result = Comparison(study, study.run_cases(cases, record=bool(report)), notes, _get_path(trace))
    if report:
        result.report(report)
    return result


def _get_path(source: Any) -> Path | None:
    if isinstance(source, TraceFile):
        return source.path
    return Path(source) if isinstance(source, str | os.PathLike) else None


def _load_hosting_app(config: FilePath | None, name: str | None) -> HostingApp:
    app = load_base_app(config, name)
    if not isinstance(app, HostingApp):
        raise ArmfulError(f"{config}: this app is {app.kind}. Use {format_staged_usage()}.")
    return app


def _prepare_study(
    trace: Any,
    cases: Sequence[Case],
    budgets_mb: Sequence[float | None],
    options: RunOptions,
    shows_progress: bool,
    trace_options: TraceOptions,
) -> tuple[Study, list[Case]]:
    """Read `trace`, and return its study and `cases` with the trace's arms."""
    known = TraceOptions.__annotations__
    if unknown := [name for name in trace_options if name not in known]:
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    with ExitStack() as stack:
        if _get_path(trace):
            trace = stack.enter_context(open_file(trace))
            reject_history(trace.path)
        stack.enter_context(show_progress(None, shows_progress))
        app, recording = read_trace_for_app(cases[0].app, trace, options.device, trace_options)
    cases = sweep.complete_cases(cases, app, budgets_mb, options.seeds)
    return Study(recording, options, shows_progress), cases
