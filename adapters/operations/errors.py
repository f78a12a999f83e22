"""Errors of the service layer that have their own HTTP status. Any other is a 422."""

from armful.engine.protocol.errors import ArmfulError


class ForbiddenError(ArmfulError):
    """The token's role does not allow the request."""


class NotFoundError(ArmfulError):
    """The named app, device, token or config version does not exist."""


class ConflictError(ArmfulError):
    """The request is well-formed, and the current state does not allow it."""


class TooLargeError(ArmfulError):
    """The request exceeds a stated size limit."""
