"""`armful demo`."""

import asyncio
import logging
import math
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from msgspec.structs import replace
from typer import Option

from armful.adapters.cli.arms import format_arms
from armful.adapters.cli.savings import format_savings
from armful.adapters.common.logs import log_to_stderr
from armful.adapters.demo import TRACE, cameras, runner
from armful.adapters.demo.images import CONTEXTS
from armful.adapters.operations.records import ArmsReport, SavingsReport
from armful.engine.protocol.errors import ArmfulError

RUN_SECONDS = 18.0


def command(
    dashboard: Annotated[
        bool, Option("--dashboard", help="Print a link to the dashboard, and run until Ctrl-C.")
    ] = False,
    port: Annotated[
        int | None,
        Option(min=1, max=65535, metavar="N", help="The dashboard's port. By default a free one."),
    ] = None,
    save_trace: Annotated[
        Path | None, Option(metavar="FILE", help="Only write a sample trace here, to replay it.")
    ] = None,
) -> None:
    """It ends within 30 s, listens on loopback only, and deletes its files."""
    if port and not dashboard:
        raise ArmfulError("--port applies to --dashboard, which is not set.")
    if save_trace:
        if dashboard:
            raise ArmfulError("--save-trace runs no fleet. Give it or --dashboard, not both.")
        if save_trace.exists():
            raise ArmfulError(f"{save_trace} exists already. Choose another name.")
        shutil.copyfile(TRACE, save_trace)
        return
    # Compiling the policy would take longer than the demo. Interpreted, it decides the same.
    os.environ.setdefault("NUMBA_DISABLE_JIT", "1")
    with TemporaryDirectory(prefix="armful-demo-") as directory:
        asyncio.run(_run_demo(Path(directory), (port or 0) if dashboard else None))


async def _run_demo(directory: Path, http_port: int | None) -> None:
    log_to_stderr(level=logging.ERROR)
    logging.getLogger("armful.client").setLevel(logging.ERROR)  # one camera fails a load on purpose
    camera_count = cameras.CAMERAS_PER_GROUP * len(cameras.CONTEXT_WEIGHTS)
    _print_progress(
        f"{camera_count} cameras read handwritten digits by day, at night and in rain, for "
        f"{RUN_SECONDS:g} s, over MQTT.\nThey start on {cameras.DEFAULT_ARM}, with two specialist "
        f"models on offer. {cameras.LABEL_SHARE:.0%} of their predictions\nget a label in the "
        f"cloud, seconds later. An error costs 1, and a download {runner.SWITCH_COST:g}.\n"
    )
    async with runner.open_demo(directory, http_port) as demo:
        if http_port is not None:
            print(f"Dashboard: {await demo.create_sign_in_link()}\n", flush=True)
        await demo.run_releases(
            RUN_SECONDS, lambda each: _print_progress(f"Added {each.arm}, {each.description}.")
        )
        _print_reports(*await demo.get_reports())
        if http_port is not None:
            _print_progress("\nThe fleet keeps running. Press Ctrl-C to stop it.")
            await demo.serve_frames(math.inf)


def _print_reports(report: ArmsReport, savings: SavingsReport) -> None:
    """Print `armful arms`, with one line in place of its tables by segment, and the savings."""
    best_arms = []
    for context in CONTEXTS:
        differences = {
            arm.name: arm.by_context[context].difference or 0.0
            for arm in report.arms
            if context in arm.by_context
        }
        best_arm = min(differences, key=differences.__getitem__, default="")
        if differences.get(best_arm, 0.0) < 0:
            best_arms.append(f"{best_arm} in context {context} ({differences[best_arm]:+.3f})")
    arms = [replace(arm, by_context={}, by_group={}) for arm in report.arms]
    lines = format_arms(replace(report, arms=arms))
    if best_arms:
        lines.append(f"Lowest loss: {', '.join(best_arms)}.")
    print("", *lines, "", *format_savings(savings), sep="\n", flush=True)


def _print_progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
