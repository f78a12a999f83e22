"""Browser sessions. They are in the store, so they survive restarts and work on every worker."""

import hmac
import secrets
import time
from dataclasses import dataclass

from armful.adapters.operations.documents import JsonDocument
from armful.adapters.operations.errors import ForbiddenError
from armful.adapters.operations.records import TokenRecord
from armful.adapters.operations.service import FleetService
from armful.adapters.operations.tokens import hash_token

SESSION_LIFETIME_SECONDS = 7 * 86400
MAX_SESSIONS_PER_TOKEN = 50


@dataclass
class _StoredSession:
    token_hash: str
    host: str
    expires_at: float


_Sessions = dict[str, _StoredSession]
"""By the hash of the session's secret, oldest first."""


class SessionRegistry:
    """A cookie holds a session's random secret, and the store holds only the secret's hash."""

    def __init__(self, service: FleetService) -> None:
        self._service = service

    async def create_session(self, token: str, host: str) -> str:
        """Return the secret of a new session for `token`, valid only for the Host header `host`."""
        record = await self._service.authenticate(token)
        if record is None:
            raise ForbiddenError("The token is unknown or revoked.")
        if record.role == "label":
            raise ForbiddenError(
                f"The token {record.name!r} has the role label. The dashboard needs read or admin."
            )
        secret, now = secrets.token_urlsafe(32), time.time()
        session = _StoredSession(hash_token(token), host, now + SESSION_LIFETIME_SECONDS)
        document = self._open_document()
        async for stored in document.read_until_written():
            sessions = {key: each for key, each in (stored or {}).items() if each.expires_at > now}
            sessions[hash_token(secret)] = session
            keys = [key for key, each in sessions.items() if each.token_hash == session.token_hash]
            for key in keys[:-MAX_SESSIONS_PER_TOKEN]:
                del sessions[key]
            if await document.write(sessions):
                break
        return secret

    async def authenticate(self, secret: str, host: str) -> TokenRecord | None:
        """Return the session's token, or None if either has ended or `host` is another one."""
        session = (await self._open_document().read() or {}).get(hash_token(secret))
        if session is None or session.host != host or session.expires_at <= time.time():
            return None
        return await self._service.authenticate_hash(session.token_hash)

    async def delete_session(self, secret: str) -> None:
        """End the session whose secret is `secret`, if it exists."""
        document = self._open_document()
        async for stored in document.read_until_written():
            if not (stored and stored.pop(hash_token(secret), None)):
                return
            if await document.write(stored):
                return

    def _open_document(self) -> JsonDocument[_Sessions]:
        return self._service.open_document("dashboard-sessions", _Sessions)


def derive_csrf_token(secret: str) -> str:
    """Return the value that the forms of the session `secret` send. It hides `secret`."""
    return hmac.new(secret.encode(), b"csrf", "sha256").hexdigest()
