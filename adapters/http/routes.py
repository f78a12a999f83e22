"""The routes under /api/v1. Each converts a request to one call of `FleetService`."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from msgspec.structs import replace

from armful.adapters.http import API_PREFIX, MAX_PAGE_SIZE
from armful.adapters.http.authorization import (
    AdminService,
    AnyRoleService,
    LabelService,
    ReadService,
)
from armful.adapters.http.bodies import (
    JsonResponse,
    SchemaRegistry,
    read_array,
    read_body,
    read_struct,
)
from armful.adapters.http.messages import ErrorBody, RollbackRequest, TokenRequest
from armful.adapters.operations import records
from armful.adapters.operations.labels import MAX_BATCH_SIZE
from armful.adapters.operations.metrics_reader import MAX_POINT_COUNT
from armful.adapters.operations.periods import Period, parse_period
from armful.adapters.sqlite.store import DATABASE
from armful.engine.ports import Label

_CHUNK_BYTES = 256 << 10
_ERROR_DESCRIPTIONS = {
    401: "The token is missing, unknown or revoked.",
    403: "The token's role does not allow the request.",
    404: "The app, device, token or version does not exist.",
    409: "The current state does not allow the request.",
    413: "The body or batch exceeds its limit.",
    422: "A parameter or the body is invalid.",
    503: "The store is unavailable. Repeat the request.",
}

schemas = SchemaRegistry()
_describe = schemas.describe_route
router = APIRouter(
    prefix=API_PREFIX,
    generate_unique_id_function=lambda route: route.name,
    responses={
        status: {"description": description, "content": schemas.describe_content(ErrorBody)}
        for status, description in _ERROR_DESCRIPTIONS.items()
    },
)

_Time = Annotated[
    str | None,
    Query(description="An age such as 7d, an ISO 8601 time, or Unix seconds.", examples=["7d"]),
]
_Text = Annotated[str | None, Query(max_length=256)]
_PageSize = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)]


def list_allowed_methods(path: str) -> list[str]:
    """Return the HTTP methods of the routes that match `path`."""
    api_routes = [route for route in router.routes if isinstance(route, APIRoute)]
    matches = [route for route in api_routes if route.path_regex.match(path)]
    return sorted(method for route in matches for method in route.methods or ())


async def _parse_period(since: _Time = None, until: _Time = None) -> Period:
    return parse_period(since, until)


async def _parse_device_query(
    device: Annotated[str | None, Query(max_length=256, description="An id or a glob.")] = None,
    group: _Text = None,
    search: _Text = None,
    arm: _Text = None,
    state: records.DeviceState | None = None,
    sort: records.DeviceSortKey = "device",
    descending: bool = False,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: _PageSize = 100,
) -> records.DeviceQuery:
    return records.DeviceQuery(**locals())


_Period = Annotated[Period, Depends(_parse_period)]
_DeviceQuery = Annotated[records.DeviceQuery, Depends(_parse_device_query)]


def _describe_stream(media_type: str) -> dict[str, Any]:
    return {"response_class": StreamingResponse, "responses": {200: {"content": {media_type: {}}}}}


def _describe_label_batch() -> dict[str, Any]:
    content = schemas.describe_content(list[Label])
    content["application/json"]["schema"]["maxItems"] = MAX_BATCH_SIZE
    return content


@router.get("/openapi.json", **_describe(dict[str, Any]))
async def get_openapi_document(_: AnyRoleService, request: Request) -> Response:
    """This document. Roles: any."""
    return JsonResponse(request.app.openapi())


@router.get("/engine", **_describe(records.EngineStatus))
async def get_engine_status(service: ReadService) -> Response:
    """The health of the engine, or of a cluster's workers. Roles: read, admin."""
    return JsonResponse(await service.get_engine_status())


@router.get("/apps", **_describe(records.FleetStatus))
async def get_status(service: ReadService) -> Response:
    """The engine's health, and the totals of each app. Roles: read, admin."""
    return JsonResponse(await service.get_status())


@router.get("/devices", **_describe(records.DevicePage))
async def list_all_devices(service: ReadService, query: _DeviceQuery) -> Response:
    """A page of the devices of all apps. Roles: read, admin."""
    return JsonResponse(await service.list_devices(query))


@router.get("/apps/{app}/devices", **_describe(records.DevicePage))
async def list_devices(service: ReadService, app: str, query: _DeviceQuery) -> Response:
    """A page of the app's devices. Roles: read, admin."""
    return JsonResponse(await service.list_devices(replace(query, app=app)))


@router.get("/apps/{app}/devices/{device}", **_describe(records.DeviceDetail))
async def get_device(service: ReadService, app: str, device: str) -> Response:
    """One device, with its current decision. Roles: read, admin."""
    return JsonResponse(await service.get_device(app, device))


@router.get("/apps/{app}/devices/{device}/timeline", **_describe(records.Timeline))
async def get_timeline(service: ReadService, app: str, device: str) -> Response:
    """What the device recently hosted and served. Roles: read, admin."""
    return JsonResponse(await service.get_timeline(app, device))


@router.get("/apps/{app}/arms", **_describe(records.ArmsReport))
async def get_arms(service: ReadService, app: str, period: _Period) -> Response:
    """Each arm's rollout state, traffic, and loss against the default arm. Roles: read, admin."""
    return JsonResponse(await service.get_arms(app, period))


@router.get("/apps/{app}/savings", **_describe(records.SavingsReport))
async def get_savings(service: ReadService, app: str, period: _Period) -> Response:
    """The cost saved against serving the default arm everywhere. Roles: read, admin."""
    return JsonResponse(await service.get_savings(app, period))


@router.get("/apps/{app}/series", **_describe(records.TimeSeries))
async def get_time_series(
    service: ReadService,
    app: str,
    period: _Period,
    points: Annotated[int, Query(ge=1, le=MAX_POINT_COUNT)] = 120,
) -> Response:
    """Cost, traffic and labels over time, in about `points` buckets. Roles: read, admin."""
    return JsonResponse(await service.get_time_series(app, period, points))


@router.post("/apps/{app}/labels", **_describe(records.LabelBatchResult, _describe_label_batch()))
async def submit_labels(service: LabelService, app: str, request: Request) -> Response:
    """Store labels durably, and answer for each item. Safe to repeat. Roles: label, admin."""
    return JsonResponse(await service.submit_labels(app, await read_array(request)))


@router.post("/apps/{app}/commands", **_describe(records.CommandResult, records.CommandRequest))
async def submit_command(service: AdminService, app: str, request: Request) -> Response:
    """Pin, release, reset or retire devices. Role: admin."""
    command = await read_struct(request, records.CommandRequest)
    return JsonResponse(await service.submit_command(app, command))


@router.get("/config", **_describe(records.ConfigRecord))
async def get_config(service: ReadService) -> Response:
    """The apps in effect, and the earlier versions. Roles: read, admin."""
    return JsonResponse(await service.get_config())


@router.put(
    "/config", **_describe(records.ConfigChange, {"text/plain": {"schema": {"type": "string"}}})
)
async def apply_config(service: AdminService, request: Request, dry_run: bool = False) -> Response:
    """Replace the apps with those of the TOML config in the body. Role: admin."""
    return JsonResponse(await service.apply_config(await read_body(request), dry_run=dry_run))


@router.post("/config/rollback", **_describe(records.ConfigChange, RollbackRequest))
async def roll_back_config(service: AdminService, request: Request) -> Response:
    """Restore an earlier version of the apps, as a new version. Role: admin."""
    body = await read_struct(request, RollbackRequest)
    return JsonResponse(await service.roll_back_config(body.version, dry_run=body.dry_run))


@router.get("/changes", **_describe(list[records.ChangeRecord]))
async def list_changes(
    service: ReadService, limit: _PageSize = 100, before: int | None = None
) -> Response:
    """The change log, newest first. Pass the last id as `before` to page. Roles: read, admin."""
    return JsonResponse(await service.list_changes(limit, before))


@router.get("/tokens", **_describe(list[records.TokenRecord]))
async def list_tokens(service: AdminService) -> Response:
    """The stored tokens, without their secrets. Role: admin."""
    return JsonResponse(await service.list_tokens())


@router.post("/tokens", **_describe(records.CreatedToken, TokenRequest))
async def create_token(service: AdminService, request: Request) -> Response:
    """Create a token. The response holds the only copy of its secret. Role: admin."""
    body = await read_struct(request, TokenRequest)
    return JsonResponse(await service.create_token(body.name, body.role))


@router.delete("/tokens/{name}", **_describe(records.TokenRecord))
async def revoke_token(service: AdminService, name: str) -> Response:
    """Revoke a token. Role: admin."""
    return JsonResponse(await service.revoke_token(name))


@router.get("/history", **_describe_stream("application/x-ndjson"))
async def export_history(
    service: AdminService, app: _Text = None, device: _Text = None, group: _Text = None
) -> Response:
    """The selected devices' events, labels and decisions, as JSON Lines. Role: admin."""
    lines = service.iter_history(records.DeviceQuery(app=app, device=device, group=group))
    chunk = bytearray(await anext(lines))  # a bad selection raises here, before the status is sent

    async def iter_chunks() -> AsyncIterator[bytes]:
        async for line in lines:
            chunk.extend(line)
            if len(chunk) >= _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
                await asyncio.sleep(0)
        yield bytes(chunk)

    return StreamingResponse(iter_chunks(), media_type="application/x-ndjson")


@router.get("/backup", **_describe_stream("application/octet-stream"))
async def download_backup(service: AdminService) -> Response:
    """A consistent copy of the state, as the database file of a state directory. Role: admin."""
    with TemporaryDirectory(prefix="armful-backup-") as directory:
        await service.write_backup(Path(directory))
        # The open file outlives its directory, so an aborted download leaves nothing behind.
        file = (Path(directory) / DATABASE).open("rb")

    async def iter_chunks() -> AsyncIterator[bytes]:
        with file:
            while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
                yield chunk

    return StreamingResponse(iter_chunks(), media_type="application/octet-stream")
