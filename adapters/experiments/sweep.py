"""Building the grid of policies × parameters × settings, and skipping what cannot run."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from msgspec import structs

from armful.adapters.experiments.settings import (
    MAX_RUNS,
    list_memory_budgets,
    override_settings,
    to_list,
)
from armful.adapters.experiments.study import Case, Study
from armful.adapters.policies.lookup import find_policy, get_policy_name, split_name_and_class
from armful.engine.hosting.app import HostingApp
from armful.engine.protocol.errors import ArmfulError
from armful.engine.sessions.learner import PolicyType, build_policy

Params = Mapping[str, Any]

DEFAULT_POLICIES = ("auto", "row", "rocf", "exp3")


def build_case(app: HostingApp, policy: str | PolicyType | None, params: Params | None) -> Case:
    """Return `app` with `policy` and `params`, both of which are validated."""
    name, policy_class = split_name_and_class(policy)
    app = override_settings(app, policy=name, params=params)
    build_policy(policy_class or find_policy(app.policy), app.policy, app.params)
    return Case(app, policy_class)


def build_parameter_grid(
    app: HostingApp,
    policies: Sequence[str | PolicyType],
    params: Mapping[str, Params | Sequence[Params]],
    seeds: int,
    **swept: Any,
) -> list[Case]:
    """Return every combination. Each of `swept` is one value, several, or None for the app's."""
    names = [get_policy_name(policy) for policy in policies]
    if unknown := [name for name in params if name not in names]:
        raise ArmfulError(
            f"There are parameters for {unknown[0]!r}, which is not among the policies compared."
        )
    variants = [
        (policy, variant)
        for policy, name in zip(policies, names, strict=True)
        for variant in to_list(params.get(name, {}))
    ]
    values = {key: to_list(value) for key, value in swept.items() if value is not None}
    check_run_count(len(variants) * prod(map(len, values.values())) * seeds)
    cases: dict[object, Case] = {}
    for setting in product(*values.values()):
        # Within a sweep, None can only mean that full feedback is unavailable.
        changes = {k: "none" if v is None else v for k, v in zip(values, setting, strict=True)}
        for policy, variant in variants:
            case = build_case(override_settings(app, **changes), policy, variant)
            cases.setdefault((case.costs, case.app.capacity, case.label, case.policy), case)
    return list(cases.values())


def check_run_count(run_count: int) -> None:
    if not 0 < run_count <= MAX_RUNS:
        raise ArmfulError(
            f"This sweep has {run_count:,} runs, and it must have 1 to {MAX_RUNS:,}. Change the "
            "policies, settings or seeds."
        )


def complete_cases(
    cases: Sequence[Case], app: HostingApp, budgets_mb: Sequence[float | None], seeds: int
) -> list[Case]:
    """Return `cases` with the arms of `app`, once for each memory budget."""
    budgets_mb = list_memory_budgets(app, budgets_mb, max(case.app.capacity for case in cases))
    check_run_count(len(cases) * len(budgets_mb) * seeds)
    arms = {key: getattr(app, key) for key in ("arms", "default_arm", "fallback_arm")}
    return [
        Case(structs.replace(case.app, **arms), case.policy, memory_mb)
        for memory_mb in budgets_mb
        for case in cases
    ]


def select_runnable(study: Study, cases: Sequence[Case]) -> tuple[list[Case], list[str]]:
    """Return the cases that can run, and notes on the others and on the policies' warnings."""
    runnable = []
    warnings: dict[str, str] = {}
    skipped: dict[tuple[str, str], dict[int, None]] = {}
    for case in cases:
        try:
            if warning := study.get_warning(case):
                warnings.setdefault(case.label, warning)
            runnable.append(case)
        except ArmfulError as error:
            label = case.label + ("" if case.memory_mb is None else f" in {case.memory_mb:g} MB")
            skipped.setdefault((label, str(error)), {})[case.app.capacity] = None
    notes = [
        f"Skipped {label} at capacity {', '.join(map(str, capacities))}: {reason}"
        for (label, reason), capacities in skipped.items()
    ]
    if not runnable:
        raise ArmfulError("Nothing can run. " + " ".join(notes))
    return runnable, [*notes, *dict.fromkeys(warnings.values())]
