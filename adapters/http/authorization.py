"""Bearer-token authentication, and the roles that each route accepts."""

from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer

from armful.adapters.operations.errors import ForbiddenError
from armful.adapters.operations.records import Role, TokenRecord
from armful.adapters.operations.service import FleetService

_bearer_scheme = HTTPBearer(auto_error=False)


async def authenticate(request: Request) -> TokenRecord:
    """Return the record of the request's bearer token, or raise a 401."""
    service: FleetService = request.app.state.service
    credentials = await _bearer_scheme(request)
    if credentials and (token := await service.authenticate(credentials.credentials)):
        return token
    detail = "Send the header Authorization: Bearer TOKEN."
    if credentials:
        detail = "The token is unknown or revoked."
    raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def _require_role(*roles: Role) -> Callable[..., Awaitable[FleetService]]:
    # The unused parameter declares the security scheme in the OpenAPI document.
    async def get_service(
        request: Request, _: Annotated[object, Depends(_bearer_scheme)]
    ) -> FleetService:
        token = await authenticate(request)
        if token.role not in roles:
            raise ForbiddenError(
                f"The token {token.name!r} has the role {token.role}, and this request needs "
                f"{' or '.join(roles)}."
            )
        service: FleetService = request.app.state.service
        return service.for_actor(token.name)

    return get_service


# A route reaches the service only through one of these, so it cannot omit the check.
AnyRoleService = Annotated[FleetService, Depends(_require_role("read", "label", "admin"))]
ReadService = Annotated[FleetService, Depends(_require_role("read", "admin"))]
LabelService = Annotated[FleetService, Depends(_require_role("label", "admin"))]
AdminService = Annotated[FleetService, Depends(_require_role("admin"))]
