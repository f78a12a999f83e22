"""`armful compare`."""

from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from armful.adapters.cli import trace_options as shared
from armful.adapters.common.options import name_cli_options
from armful.adapters.common.outputs import check_outputs, open_text_output
from armful.adapters.common.spreadsheet import write_csv
from armful.adapters.experiments import api
from armful.adapters.experiments.sweep import DEFAULT_POLICIES, check_run_count
from armful.engine.protocol.errors import ArmfulError


def _build_list_option(metavar: str, description: str, default: str) -> Any:
    return Option(metavar=f"{metavar},...", help=f"{description}  [default: {default}]")


def command(
    trace: shared.Trace,
    policy: Annotated[
        list[str] | None,
        _build_list_option("NAME", "Names, or FILE.py:Class.", ",".join(DEFAULT_POLICIES)),
    ] = None,
    param: Annotated[
        list[str] | None,
        Option(metavar="POLICY.KEY=VALUE", help="A parameter. Repeat a key to try each value."),
    ] = None,
    capacity: Annotated[list[str] | None, _build_list_option("M", "Capacities.", "1,2")] = None,
    switch_cost: Annotated[list[str] | None, _build_list_option("X", "Switch costs.", "1")] = None,
    feedback_cost: Annotated[
        list[str] | None, _build_list_option("X", "Feedback costs.", "none")
    ] = None,
    memory_mb: Annotated[
        list[str] | None, _build_list_option("MB", "Memory budgets.", "no limit")
    ] = None,
    arm_switch_cost: shared.ArmSwitchCost = None,
    arm_size_mb: shared.ArmSize = None,
    default_arm: shared.DefaultArm = None,
    fleet_learning: shared.FleetLearning = None,
    label_delay: shared.LabelDelay = None,
    label_rate: shared.LabelRate = None,
    observe: shared.Observe = None,
    config: shared.Config = None,
    app: shared.App = None,
    seed: shared.Seed = None,
    seeds: shared.Seeds = 10,
    device: shared.Device = None,
    horizon: shared.Horizon = None,
    loss_range: shared.LossRange = None,
    rewards: shared.Rewards = None,
    arm: shared.Arm = None,
    ignore: shared.Ignore = None,
    loss: shared.Loss = None,
    label_column: shared.LabelColumn = None,
    device_column: shared.DeviceColumn = None,
    context_column: shared.ContextColumn = None,
    group_column: shared.GroupColumn = None,
    step_column: shared.StepColumn = None,
    arm_column: shared.ArmColumn = None,
    loss_column: shared.LossColumn = None,
    prediction_column: shared.PredictionColumn = None,
    sheet: shared.Sheet = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Processes.  [default: all cores, on a long sweep]")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on the Dask cluster at this address.")
    ] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write the results as CSV.")] = None,
    report: shared.Report = None,
    as_json: shared.AsJson = False,
) -> None:
    """Says whether another slot, or more memory, is worth it. Lists take commas.

    Options override a config."""
    arguments = shared.build_api_arguments(locals())
    check_outputs([csv, report], [trace, config])
    for name in ("policy", "capacity", "switch_cost", "feedback_cost", "memory_mb"):
        arguments[name] = _split_items(arguments.get(name))
    policies = arguments.pop("policy")
    with name_cli_options():
        params = _parse_param_variants(param, policies)
        comparison = api.compare(trace, policies, params=params, progress=True, **arguments)
    shared.print_results(comparison, as_json)
    if csv:
        rows = comparison.rows()
        with open_text_output(csv) as file:
            write_csv(file, list(rows[0]), (list(row.values()) for row in rows))


def _split_items(options: list[str] | None) -> list[Any] | None:
    return [item.strip() for option in options for item in option.split(",")] if options else None


def _parse_param_variants(
    options: list[str] | None, policies: list[str] | None
) -> dict[str, list[dict[str, Any]]]:
    """Return each policy's parameter sets: every combination of the values given for its keys."""
    values: dict[str, dict[str, list[Any]]] = {}
    for name, value in shared.parse_pairs(options, "--param"):
        policy, _, key = name.rpartition(".")
        if not policy:
            if len(policies or ()) != 1 or not policies:
                raise ArmfulError(f"Say whose parameter {key!r} is: --param POLICY.{key}={value}")
            policy = policies[0]
        values.setdefault(policy, {}).setdefault(key, []).append(value)
    for keys in values.values():
        check_run_count(prod(map(len, keys.values())))
    return {
        policy: [
            dict(zip(keys, combination, strict=True)) for combination in product(*keys.values())
        ]
        for policy, keys in values.items()
    }
