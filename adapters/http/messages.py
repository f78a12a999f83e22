"""Request and response bodies that are not records of the service, and the error statuses."""

from typing import Annotated

from msgspec import Meta, Struct

from armful.adapters.operations.errors import (
    ConflictError,
    ForbiddenError,
    NotFoundError,
    TooLargeError,
)
from armful.adapters.operations.records import Role
from armful.adapters.operations.tokens import TOKEN_NAME_PATTERN
from armful.engine.ports import StoreUnavailableError
from armful.engine.protocol.errors import ArmfulError

ERROR_STATUSES: dict[type[ArmfulError], int] = {
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    TooLargeError: 413,
    StoreUnavailableError: 503,
    ArmfulError: 422,
}


class ErrorBody(Struct):
    """`detail` names the cause and the fix."""

    detail: str


class TokenRequest(Struct, forbid_unknown_fields=True):
    """A token to create. Its name appears in the change log."""

    name: Annotated[str, Meta(pattern=TOKEN_NAME_PATTERN)]
    role: Role


class RollbackRequest(Struct, forbid_unknown_fields=True):
    """`version` defaults to the one before the current version."""

    version: int | None = None
    dry_run: bool = False
