"""`armful changes`."""

from typing import Annotated

from typer import Option

from armful.adapters.cli import state_options as options
from armful.adapters.cli.formatting import format_time, print_lines
from armful.adapters.common.terminal import format_table
from armful.adapters.http import MAX_PAGE_SIZE


def command(
    limit: Annotated[
        int, Option(min=1, max=MAX_PAGE_SIZE, metavar="N", help="Show this many changes.")
    ] = 50,
    before: Annotated[
        int | None, Option(metavar="ID", help="Show only changes with a lower id.")
    ] = None,
    as_json: options.AsJson = False,
    state: options.State = options.DEFAULT_STATE,
    cluster: options.Cluster = None,
    server: options.Server = None,
) -> None:
    """The newest change comes first. `by` is a token's name, or local:USER."""
    changes = options.call_service(
        state, cluster, server, lambda service: service.list_changes(limit, before)
    )
    if as_json:
        options.print_json({"changes": changes})
        return
    header = ["id", "time", "by", "action", "app", "description"]
    rows = [
        [
            str(each.id),
            format_time(each.at),
            each.actor,
            each.action,
            each.app or "",
            each.description,
        ]
        for each in changes
    ]
    print_lines(format_table([header, *rows], len(header)) if rows else ["There are no changes."])
