"""`armful pin`."""

from typing import Annotated

from typer import Argument, Option

from armful.adapters.cli import state_options as options
from armful.adapters.cli.device_commands import App, Device, submit_command
from armful.adapters.operations.records import MAX_WAIT_SECONDS, CommandRequest


def command(
    app: App,
    device: Device,
    arms: Annotated[list[str], Argument(metavar="ARM...")],
    group: options.GroupFilter = None,
    allow_new: Annotated[
        bool, Option("--allow-new", help="Accept a device that has not connected yet.")
    ] = False,
    wait: Annotated[
        float,
        Option(min=0, max=MAX_WAIT_SECONDS, metavar="SECONDS", help="Wait for the arms to load."),
    ] = 5.0,
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
    state: options.State = options.DEFAULT_STATE,
    cluster: options.Cluster = None,
    server: options.Server = None,
) -> None:
    """The pin lasts until `armful release`, and overrides the daily limits. It exits with 1 if
    a device cannot host the arms, or fails to load them."""
    request = CommandRequest(
        command="pin",
        device=device,
        group=group,
        arms=arms,
        allow_new=allow_new,
        dry_run=dry_run,
        wait=wait,
    )
    submit_command(app, request, as_json, state, cluster, server)
