"""`armful backup`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from armful.adapters.cli.state_options import DEFAULT_STATE, Cluster, Server, State, call_service


def command(
    target: Annotated[Path, Argument(metavar="DIR")],
    state: State = DEFAULT_STATE,
    cluster: Cluster = None,
    server: Server = None,
) -> None:
    """The copy is a state directory. To restore it, pass it to `armful serve --state`, or to
    `armful migrate` for a cluster."""
    call_service(state, cluster, server, lambda service: service.write_backup(target))
    print(f"Copied {server or cluster or state} to {target}.")
