"""`armful check`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Exit, Option

from armful.adapters.checks import api
from armful.adapters.cli.trace_options import AsJson, parse_pairs


def command(
    policy: Annotated[str, Argument(metavar="POLICY", help="A name, or FILE.py:Class.")],
    param: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A policy parameter. Repeatable.")
    ] = None,
    only: Annotated[
        list[str] | None, Option(metavar="CHECK", help=f"Repeatable: {', '.join(api.CHECKS)}.")
    ] = None,
    effort: Annotated[int, Option(metavar="N", help="N times the seeds and the steps.")] = 1,
    save_state: Annotated[
        Path | None, Option(metavar="FILE", help="If the checks pass, save sample state here.")
    ] = None,
    load_state: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Sample state of an earlier version to migrate. Repeatable."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Each failure gives the smallest case found and a fix, and makes the exit status 1."""
    params = dict(parse_pairs(param, "--param"))
    on_result = None if as_json else partial(print, file=sys.stdout, flush=True)
    with redirect_stdout(sys.stderr):  # keeps a policy's own output out of the results
        report = api.check(
            policy,
            *only or (),
            params=params,
            effort=effort,
            state_files=load_state or (),
            on_result=on_result,
        )
        if save_state and not report.failed:
            api.save_state(policy, save_state, params=params)
    print(msgspec.json.encode(report).decode() if as_json else f"\n{report.format_summary()}")
    if report.failed:
        raise Exit(1)
