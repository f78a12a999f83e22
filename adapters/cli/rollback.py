"""`armful rollback`."""

from typing import Annotated

from typer import Option

from armful.adapters.cli import state_options as options
from armful.adapters.cli.apply import print_config_change


def command(
    to: Annotated[
        int | None, Option(metavar="VERSION", help="The version, as `armful changes` lists it.")
    ] = None,
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
    state: options.State = options.DEFAULT_STATE,
    cluster: options.Cluster = None,
    server: options.Server = None,
) -> None:
    """By default it restores the previous version. The result is a new version, so a second
    rollback undoes the first."""
    change = options.call_service(
        state, cluster, server, lambda service: service.roll_back_config(to, dry_run=dry_run)
    )
    print_config_change(change, as_json)
