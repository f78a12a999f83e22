"""`armful replay`."""

from inspect import signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from armful.adapters.cli import trace_options as shared
from armful.adapters.common.history import is_history
from armful.adapters.common.options import format_option, name_cli_options
from armful.adapters.common.outputs import check_outputs
from armful.adapters.experiments import api
from armful.adapters.experiments.settings import build_run_options, load_base_app
from armful.adapters.traces.files import TraceFile, open_file
from armful.engine.protocol.errors import ArmfulError


def command(
    trace: shared.Trace,
    policy: Annotated[
        str | None, Option(metavar="NAME", help="A name, or FILE.py:Class.  [default: auto]")
    ] = None,
    param: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A policy parameter. Repeatable.")
    ] = None,
    capacity: Annotated[
        int | None, Option(metavar="M", help="How many arms a device hosts.  [default: 2]")
    ] = None,
    switch_cost: Annotated[
        float | None, Option(metavar="X", help="The cost of loading an arm.  [default: 1]")
    ] = None,
    feedback_cost: Annotated[
        str | None, Option(metavar="X", help="The cost of scoring every arm once.  [default: none]")
    ] = None,
    memory_mb: Annotated[
        float | None,
        Option(metavar="MB", help="Each device's memory for arms.  [default: no limit]"),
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
    seeds: shared.Seeds = 1,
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
    log: Annotated[
        Path | None, Option(metavar="FILE", help="Write a JSON line a step, for the first seed.")
    ] = None,
    report: shared.Report = None,
    as_json: shared.AsJson = False,
) -> None:
    """A trace has a header of arm names and a row of losses a step. Options override a config."""
    arguments = shared.build_api_arguments(locals())
    if param:
        arguments["params"] = dict(shared.parse_pairs(param, "--param"))
    check_outputs([log, report], [trace, config])
    with name_cli_options(), open_file(trace) as file:
        build_run_options(seeds=seeds, label_delay=label_delay, device=device)
        if is_history(file.path):
            from armful.adapters.cli import replay_history

            unchanged = {"seeds": 1, "label_delay": 0, "device": device}
            overrides = [format_option(k) for k, v in arguments.items() if v != unchanged.get(k)]
            replay_history.run(
                file.path, overrides=overrides, policy=policy, device=device, as_json=as_json
            )
        elif (base_app := load_base_app(config, app)).kind == "staged":
            shared.print_results(_replay_staged(file, base_app, arguments), as_json)
        else:
            shared.print_results(api.replay(file, progress=True, **arguments), as_json)


def _replay_staged(trace: TraceFile, app: Any, arguments: dict[str, Any]) -> Any:
    from armful.adapters.experiments.staged_api import replay_staged

    arguments = {k: value for k, value in arguments.items() if k not in ("config", "app")}
    supported = signature(replay_staged).parameters
    if unsupported := [format_option(name) for name in arguments if name not in supported]:
        raise ArmfulError(f"A staged app takes no {', '.join(unsupported)}. Leave that out.")
    return replay_staged(trace, app, **arguments)
