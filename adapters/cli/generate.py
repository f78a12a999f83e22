"""`armful generate`."""

from math import isfinite
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from armful.adapters.common.outputs import check_outputs, open_output
from armful.adapters.traces.synthetic import GENERATORS, generate_trace
from armful.adapters.traces.write import write_trace
from armful.engine.hosting.app import MAX_ARMS
from armful.engine.protocol.errors import ArmfulError, format_suggestion

KINDS = [*GENERATORS, "staged"]
MAX_STEPS = 10**9


def command(
    kind: Annotated[str, Argument(help=f"One of {', '.join(KINDS)}.")],
    out: Annotated[
        Path | None,
        Option("--out", "-o", help="A .csv, .csv.gz or .npy file. Unset, standard output."),
    ] = None,
    steps: Annotated[
        int, Option(min=1, max=MAX_STEPS, help="Steps, or rounds of a staged trace.")
    ] = 100_000,
    arms: Annotated[int, Option(min=1, max=MAX_ARMS, help="For ds, a power of two.")] = 4,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same trace.")] = 0,
    switch_cost: Annotated[
        float, Option(min=0, help="The cost that mhm, ds, counter-1 and counter-3 are built for.")
    ] = 1.0,
    feedback_cost: Annotated[
        float, Option(min=0, help="The cost that mhm and ds are built for.")
    ] = 1.0,
    period: Annotated[
        int | None, Option(min=1, help="Steps in a cycle of drifting. Unset, half of the trace.")
    ] = None,
    save_config: Annotated[
        Path | None,
        Option(help="Where to save the app that matches a staged trace. Unset, standard output."),
    ] = None,
) -> None:
    """mhm, ds and counter-1 to counter-3 are the adversaries of the Power-of-2-Arms paper."""
    if kind not in KINDS:
        raise ArmfulError(f"There is no kind of trace {kind!r}. {format_suggestion(kind, KINDS)}")
    if not isfinite(switch_cost + feedback_cost):
        raise ArmfulError("--switch-cost and --feedback-cost must be finite numbers, such as 1.")
    if kind == "staged":
        _write_staged_trace(out, save_config, steps, seed)
        return
    if save_config:
        raise ArmfulError(f"--save-config is for staged traces, and {kind} needs none.")
    costs = {"switch_cost": switch_cost, "feedback_cost": feedback_cost}
    write_trace(generate_trace(kind, steps, arms, seed=seed, period=period, **costs), out)


def _write_staged_trace(out: Path | None, config: Path | None, rounds: int, seed: int) -> None:
    from armful.adapters.traces.synthetic_staged import write_staged_problem

    if out is None or not out.name.lower().endswith((".csv", ".csv.gz")):
        raise ArmfulError(
            "a staged trace needs a .csv or .csv.gz file, since it comes with a config. "
            "Add --out cascade.csv."
        )
    check_outputs([out, config], [])
    app = write_staged_problem(out, rounds=rounds, seed=seed)
    with open_output(config) as file:
        file.write(app.encode())
