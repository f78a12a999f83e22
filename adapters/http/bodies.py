"""Connecting msgspec types to FastAPI: bounded request bodies, responses and their schemas."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from fastapi import Request
from fastapi.responses import JSONResponse

from armful.adapters.http import MAX_BODY_BYTES
from armful.adapters.operations.errors import TooLargeError
from armful.engine.protocol.errors import ArmfulError

T = TypeVar("T")

SECURITY_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}

_REFERENCE_TEMPLATE = "#/components/schemas/{name}"


class JsonResponse(JSONResponse):
    """Encodes msgspec structs directly."""

    def init_headers(self, headers: Mapping[str, str] | None = None) -> None:
        super().init_headers({**SECURITY_HEADERS, **(headers or {})})

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class SchemaRegistry:
    """Builds the OpenAPI fragments of msgspec types, and collects the schemas that they name."""

    def __init__(self) -> None:
        self.components: dict[str, Any] = {}

    def describe_content(self, body_type: Any) -> dict[str, Any]:
        """Return an OpenAPI `content` object for a JSON body of `body_type`."""
        [schema], components = msgspec.json.schema_components(
            [body_type], ref_template=_REFERENCE_TEMPLATE
        )
        self.components |= components
        return {"application/json": {"schema": schema}}

    def describe_route(self, response_type: Any, request: Any = None) -> dict[str, Any]:
        """Return a route's keyword arguments. `request` is a type, or a `content` object."""
        options: dict[str, Any] = {
            "responses": {200: {"content": self.describe_content(response_type)}}
        }
        if request is not None:
            content = request if isinstance(request, dict) else self.describe_content(request)
            options["openapi_extra"] = {"requestBody": {"required": True, "content": content}}
        return options


async def read_body(request: Request) -> bytes:
    """Return the request's body. Raises `TooLargeError` once it exceeds `MAX_BODY_BYTES`."""
    body = bytearray()
    if int(request.headers.get("content-length", 0)) <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
        else:
            return bytes(body)
    raise TooLargeError(f"A request's body may hold at most {MAX_BODY_BYTES >> 20} MiB.")


async def read_struct(request: Request, body_type: type[T]) -> T:
    """Return the request's JSON body as a `body_type`."""
    try:
        return msgspec.json.decode(await read_body(request), type=body_type)
    except (ValueError, RecursionError) as error:
        raise ArmfulError(f"The body is invalid: {error}.") from None


async def read_array(request: Request) -> list[Any]:
    """Return the request's JSON array. Unlike msgspec, `json` lets a NaN spoil only its item."""
    try:
        items = json.loads(await read_body(request))
    except (ValueError, RecursionError) as error:
        raise ArmfulError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(items, list):
        raise ArmfulError('The body must be an array, as in [{"prediction_id": "a", "label": 1}].')
    return items
