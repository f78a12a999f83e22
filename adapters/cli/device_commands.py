"""What `pin`, `release`, `reset` and `retire` share."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from msgspec.structs import replace
from typer import Argument, Exit, Option

from armful.adapters.cli.state_options import (
    DEFAULT_STATE,
    AsJson,
    Cluster,
    DryRun,
    GroupFilter,
    Server,
    Service,
    State,
    call_service,
    print_json,
)
from armful.adapters.common.terminal import escape_control_characters, format_count
from armful.adapters.operations.records import (
    CommandOutcome,
    CommandRequest,
    CommandResult,
    CommandStatus,
)
from armful.engine.ports import CommandType
from armful.engine.protocol.errors import ArmfulError

App = Annotated[str, Argument(metavar="APP")]
Device = Annotated[str, Argument(metavar="DEVICE", help="An id, or a glob such as 'porch-*'.")]

_MAX_LISTED_DEVICE_COUNT = 20
_FAILED_STATUSES = ("rejected", "load_failed")
_STATUS_TEXTS: dict[CommandStatus, str] = {
    "selected": "selected",
    "rejected": "not pinned",
    "queued": "stored, and waiting for an engine to apply it",
    "applied": "applied",
    "loading": "pinned, not loaded yet",
    "loaded": "pinned and loaded",
    "load_failed": "pinned, but loading failed",
}


def create_command(command_type: CommandType, description: str) -> Callable[..., None]:
    """Return the CLI function of `release`, `reset` or `retire`."""

    def command(
        app: App,
        device: Device,
        group: GroupFilter = None,
        yes: Annotated[
            bool,
            Option(
                "--yes",
                hidden=command_type == "release",
                help="Confirm that several devices may lose their learning.",
            ),
        ] = False,
        dry_run: DryRun = False,
        as_json: AsJson = False,
        state: State = DEFAULT_STATE,
        cluster: Cluster = None,
        server: Server = None,
    ) -> None:
        request = CommandRequest(command=command_type, device=device, group=group, dry_run=dry_run)
        is_confirmed = yes or dry_run or command_type == "release"
        submit_command(app, request, as_json, state, cluster, server, is_confirmed=is_confirmed)

    command.__doc__ = description
    return command


def submit_command(
    app: str,
    request: CommandRequest,
    as_json: bool,
    state: Path,
    cluster: str | None,
    server: str | None,
    *,
    is_confirmed: bool = True,
) -> None:
    """Submit `request`, print the outcomes, and exit with 1 if it failed on any device."""

    async def submit(service: Service) -> CommandResult:
        if not is_confirmed:
            preview = await service.submit_command(app, replace(request, dry_run=True))
            if (count := len(preview.outcomes)) > 1:
                raise ArmfulError(
                    f"{request.command} would discard the learning of {count:,} devices. "
                    "List them with --dry-run, or confirm with --yes."
                )
        return await service.submit_command(app, request)

    result = call_service(state, cluster, server, submit)
    if as_json:
        print_json(result)
    else:
        _print_outcomes(result.outcomes, request.dry_run)
    if any(outcome.status in _FAILED_STATUSES for outcome in result.outcomes):
        raise Exit(1)


def _print_outcomes(outcomes: list[CommandOutcome], dry_run: bool) -> None:
    failures_first = sorted(outcomes, key=lambda outcome: outcome.status not in _FAILED_STATUSES)
    listed = outcomes if dry_run else failures_first[:_MAX_LISTED_DEVICE_COUNT]
    for outcome in listed:
        line = f"{outcome.device}: {_STATUS_TEXTS[outcome.status]}"
        if outcome.reason:
            line += f"; {outcome.reason.rstrip('.')}"
        if outcome.hosted is not None:
            line += f". Loaded now: {', '.join(outcome.hosted) or 'nothing'}"
        print(escape_control_characters(f"{line}."))
    if len(listed) < len(outcomes):
        print(f"... and {len(outcomes) - len(listed):,} more, which --json lists.")
    if len(outcomes) > 1:
        for status, count in Counter(outcome.status for outcome in outcomes).items():
            print(f"In all, {format_count(count, 'device')}: {_STATUS_TEXTS[status]}.")
    if dry_run:
        print("Dry run: nothing was changed.")
