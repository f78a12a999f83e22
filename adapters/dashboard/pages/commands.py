"""Pin, release, reset and retire. GET shows what would change, and POST confirms it."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import msgspec
from fastapi import Depends, Query, Response
from msgspec.structs import replace

from armful.adapters.dashboard.charts import assign_colors
from armful.adapters.dashboard.routing import (
    AdminPage,
    Page,
    VerifiedForm,
    create_router,
    get_status_code,
)
from armful.adapters.operations.errors import ConflictError
from armful.adapters.operations.records import CommandRequest
from armful.engine.ports import CommandType
from armful.engine.protocol.errors import ArmfulError

_WAIT_SECONDS = 3.0

router = create_router()


async def _parse_request(
    command: CommandType, device: Annotated[str, Query(min_length=1)], group: str = ""
) -> CommandRequest:
    return CommandRequest(command=command, device=device, group=group or None, wait=_WAIT_SECONDS)


RequestedCommand = Annotated[CommandRequest, Depends(_parse_request)]


@router.get("/command")
async def show_confirmation(page: AdminPage, request: RequestedCommand) -> Response:
    return await _render_confirmation(page, request)


@router.post("/command")
async def run_command(page: AdminPage, request: RequestedCommand, form: VerifiedForm) -> Response:
    request = replace(request, arms=form.getlist("arm"))
    try:
        is_destructive = request.command in ("reset", "retire")
        if is_destructive and form.get("selection") != _hash_ids(
            await _select_device_ids(page, request)
        ):
            raise ConflictError("The matching devices have changed. Check the list again.")
        result = await page.service.submit_command(page.require_app().app, request)
    except ArmfulError as error:
        return await _render_confirmation(page, request, error)
    successes = ("applied", "loaded")
    return page.render(
        "command_result.html",
        request=request,
        outcomes=sorted(result.outcomes, key=lambda outcome: outcome.status in successes),
        status_counts=Counter(outcome.status for outcome in result.outcomes),
    )


async def _render_confirmation(
    page: Page, request: CommandRequest, error: ArmfulError | None = None
) -> Response:
    app = page.require_app()
    if request.command == "pin" and app.kind == "staged":
        raise ConflictError(f"{app.app!r} is a staged app, which has no arms to pin.")
    device_ids = await _select_device_ids(page, request)
    return page.render(
        "command.html",
        get_status_code(error) if error else 200,
        request=request,
        device_ids=device_ids,
        selection=_hash_ids(device_ids),
        settings=(await page.service.get_config()).apps.get(app.app, {}),
        colors=assign_colors(await page.list_arms()),
        error=error,
    )


async def _select_device_ids(page: Page, request: CommandRequest) -> list[str]:
    """Return the ids that `request` matches. A release selects them without needing arms."""
    dry_run = replace(request, command="release", arms=[], dry_run=True)
    result = await page.service.submit_command(page.require_app().app, dry_run)
    return [outcome.device for outcome in result.outcomes]


def _hash_ids(device_ids: Sequence[str]) -> str:
    return hashlib.sha256(msgspec.json.encode(device_ids)).hexdigest()
