"""Response headers, the session cookie, and the checks that every form passes."""

from typing import Any

from fastapi import Request
from starlette.datastructures import QueryParams

from armful.adapters.http import bodies
from armful.adapters.operations.errors import ForbiddenError, TooLargeError

MAX_FORM_BYTES = 256 << 10

SECURITY_HEADERS = {
    **bodies.SECURITY_HEADERS,
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}


def get_host(request: Request) -> str:
    """Return the Host header. A page that rebinds its DNS name cannot change this value."""
    return request.headers.get("host", "").lower()


def get_cookie_name(request: Request) -> str:
    """Return the session cookie's name. It has the port, since browsers ignore ports in cookies."""
    port = get_host(request).rpartition(":")[2]
    return f"armful_session_{port}" if port.isascii() and port.isdigit() else "armful_session"


def get_cookie_options(request: Request) -> dict[str, Any]:
    """Return the session cookie's attributes. Lax lets a link from another site open signed in."""
    return {"httponly": True, "samesite": "lax", "secure": request.scope["scheme"] == "https"}


async def read_form(request: Request) -> QueryParams:
    """Return the fields of a URL-encoded form. Raises `ForbiddenError` for another origin's."""
    if not _is_same_origin(request):
        raise ForbiddenError("The form was sent from another site. Open the dashboard directly.")
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_FORM_BYTES:
            raise TooLargeError(f"A form may hold at most {MAX_FORM_BYTES >> 10} KiB.")
    return QueryParams(body)


def _is_same_origin(request: Request) -> bool:
    # Browsers send Sec-Fetch-Site only over HTTPS or to localhost, and Origin with every POST.
    if site := request.headers.get("sec-fetch-site"):
        return site in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is None or origin.lower().partition("://")[2] == get_host(request)
