"""The FastAPI applications: the full one of `--http`, and the one of `--metrics`."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any, Protocol

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from armful.adapters.http import API_PREFIX, routes
from armful.adapters.http.authorization import authenticate
from armful.adapters.http.bodies import SECURITY_HEADERS, JsonResponse
from armful.adapters.http.fleet_metrics import collect_fleet_metrics
from armful.adapters.http.messages import ERROR_STATUSES, ErrorBody
from armful.adapters.operations.query_cache import QueryCache
from armful.adapters.operations.service import FleetService
from armful.engine.protocol.errors import ArmfulError

log = structlog.get_logger()

_FLEET_METRICS_TIMEOUT_SECONDS = 3.0
_PROMETHEUS_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class HealthReport(Protocol):
    @property
    def problems(self) -> Sequence[str]: ...


GetHealth = Callable[[], HealthReport]

Extension = Callable[[FastAPI, FleetService], None]
"""Adds routes or mounts outside /api/v1, such as the dashboard. It does its own authentication,
with `FleetService.authenticate`, and records changes through `FleetService.for_actor`."""


def create_metrics_application(
    service: FleetService, get_health: GetHealth, registry: CollectorRegistry
) -> FastAPI:
    """Return an application with /health and /metrics, which need no token."""
    application = FastAPI(
        title="Armful",
        version=version("armful"),
        openapi_url=None,
        redirect_slashes=False,
        default_response_class=JsonResponse,
    )
    cache = QueryCache()

    async def render_fleet_metrics() -> bytes:
        return generate_latest(await collect_fleet_metrics(service))

    @application.get("/health", include_in_schema=False)
    async def get_health_text() -> Response:
        problems = get_health().problems
        text = "".join(f"{line}\n" for line in problems or ["ok"])
        return PlainTextResponse(text, 503 if problems else 200, SECURITY_HEADERS)

    @application.get("/metrics", include_in_schema=False)
    async def get_metrics_text() -> Response:
        text = generate_latest(registry)
        with suppress(ArmfulError, TimeoutError):  # the engine's metrics must outlast the store
            async with asyncio.timeout(_FLEET_METRICS_TIMEOUT_SECONDS):
                text += await cache.get("metrics", render_fleet_metrics)
        return Response(text, headers=SECURITY_HEADERS, media_type=_PROMETHEUS_MEDIA_TYPE)

    return application


def create_application(
    service: FleetService,
    get_health: GetHealth,
    registry: CollectorRegistry,
    extensions: Sequence[Extension] = (),
) -> FastAPI:
    """Return an application with the API, /health, /metrics and the `extensions`."""
    application = create_metrics_application(service, get_health, registry)
    application.state.service = service
    application.include_router(routes.router)
    for error_type, status in ERROR_STATUSES.items():
        application.add_exception_handler(error_type, partial(_handle_service_error, status))
    application.exception_handler(RequestValidationError)(_handle_validation_error)
    application.exception_handler(HTTPException)(_handle_http_error)
    application.add_exception_handler(ClientDisconnect, partial(_handle_service_error, 400))
    application.add_exception_handler(Exception, _handle_unexpected_error)
    generate_document = application.openapi

    def get_document() -> dict[str, Any]:
        document = generate_document()
        document["components"].setdefault("schemas", {}).update(routes.schemas.components)
        return document

    application.openapi = get_document  # type: ignore[method-assign]
    for extend in extensions:
        extend(application, service)
    return application


async def _handle_service_error(status: int, _: Request, error: Exception) -> Response:
    return JsonResponse(ErrorBody(str(error).encode(errors="replace").decode()), status)


async def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    reasons = [f"{each['loc'][-1]}: {each['msg']}." for each in error.errors()]
    return JsonResponse(ErrorBody(" ".join(reasons)), 422)


async def _handle_http_error(request: Request, error: HTTPException) -> Response:
    if error.status_code in (404, 405) and request.url.path.startswith(API_PREFIX):
        if error.status_code == 405:  # Starlette lists only the first matching route's methods
            error.headers = {"Allow": ", ".join(routes.list_allowed_methods(request.scope["path"]))}
        try:
            await authenticate(request)
        except HTTPException as unauthenticated:
            error = unauthenticated
    return JsonResponse(ErrorBody(error.detail), error.status_code, error.headers)


async def _handle_unexpected_error(request: Request, error: Exception) -> Response:
    log.error("request failed", method=request.method, path=request.url.path, exc_info=error)
    return JsonResponse(ErrorBody("The request failed. The engine's log has the cause."), 500)
