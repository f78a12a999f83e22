"""API tokens. The store holds only their SHA-256 hashes, which suffices for random secrets."""

import hashlib
import os
import re
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from armful.adapters.operations.change_log import append_change
from armful.adapters.operations.documents import JsonDocument
from armful.adapters.operations.errors import ConflictError, NotFoundError
from armful.adapters.operations.records import CreatedToken, Role, TokenRecord
from armful.engine.ports import Store
from armful.engine.protocol.errors import ArmfulError, format_suggestion

TOKEN_VARIABLE = "ARMFUL_API_TOKEN"
TOKEN_FILE = "api-token"
TOKEN_NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$"
MAX_TOKEN_COUNT = 1000

_INITIAL_TOKEN_NAME = "initial"


@dataclass
class _StoredToken:
    record: TokenRecord
    sha256: str


def read_environment_token() -> str | None:
    """Return the value of ARMFUL_API_TOKEN, or None if it is unset or empty."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise ArmfulError(f"{TOKEN_VARIABLE} must be printable ASCII without spaces.")
    return token or None


class TokenRegistry:
    """The stored tokens, plus `environment_token`, an admin token that is never stored."""

    def __init__(self, store: Store, environment_token: str | None = None) -> None:
        self._store = store
        self._environment_hash = environment_token and hash_token(environment_token)

    async def authenticate(self, token: str) -> TokenRecord | None:
        """Return the record of the secret `token`, or None if it is unknown or revoked."""
        return await self.authenticate_hash(hash_token(token))

    async def authenticate_hash(self, digest: str) -> TokenRecord | None:
        """Like `authenticate`, for the `hash_token` of a token that was presented earlier."""
        if self._environment_hash and secrets.compare_digest(digest, self._environment_hash):
            return TokenRecord(TOKEN_VARIABLE, "admin", 0.0)
        for stored in await self._open_document().read() or ():
            if secrets.compare_digest(digest, stored.sha256):
                return stored.record
        return None

    async def list_tokens(self) -> list[TokenRecord]:
        """Return the stored tokens, oldest first."""
        return [stored.record for stored in await self._open_document().read() or ()]

    async def create_token(self, name: str, role: Role, actor: str) -> CreatedToken:
        """Create a token on behalf of `actor`. The result is the only copy of its secret."""
        return await self._add_token(name, role, _generate_token(), actor)

    async def revoke_token(self, name: str, actor: str) -> TokenRecord:
        """Delete the token called `name`, and return its record. Its next request gets 401."""
        document = self._open_document()
        async for stored in document.read_until_written():
            tokens = {token.record.name: token for token in stored or ()}
            if not (revoked := tokens.pop(name, None)):
                raise NotFoundError(
                    f"There is no token {name!r}. {format_suggestion(name, tokens)}"
                )
            if await document.write(list(tokens.values())):
                break
        await append_change(self._store, actor, "revoke_token", f"token {name}")
        assert revoked
        return revoked.record

    async def create_initial_token(self, directory: Path) -> Path | None:
        """Write an admin token to a private file in `directory`, and return the file's path.

        Does nothing if there is an environment token, or if a token was ever stored.
        """
        if self._environment_hash or await self._open_document().read() is not None:
            return None
        token, path = _generate_token(), directory / TOKEN_FILE
        # The file comes first: after a crash between the two writes, the next start repeats both.
        path.unlink(missing_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            print(token, file=file, flush=True)
            os.fsync(file.fileno())
        await self._add_token(_INITIAL_TOKEN_NAME, "admin", token, "engine")
        return path

    async def _add_token(self, name: str, role: Role, token: str, actor: str) -> CreatedToken:
        if not re.fullmatch(TOKEN_NAME_PATTERN, name):
            raise ArmfulError(
                "A token's name must be 1 to 64 letters, digits or _.@- and start with a letter "
                f"or digit, not {name[:80]!r}."
            )
        record = TokenRecord(name, role, time.time())
        document = self._open_document()
        async for stored in document.read_until_written():
            tokens = stored or []
            if name in (TOKEN_VARIABLE, *(each.record.name for each in tokens)):
                raise ConflictError(f"A token {name!r} exists. Revoke it, or use another name.")
            if len(tokens) >= MAX_TOKEN_COUNT:
                raise ConflictError(f"There are {MAX_TOKEN_COUNT:,} tokens. Revoke one first.")
            if await document.write([*tokens, _StoredToken(record, hash_token(token))]):
                break
        await append_change(self._store, actor, "create_token", f"token {name}, role {role}")
        return CreatedToken(name, role, record.created_at, token)

    def _open_document(self) -> JsonDocument[list[_StoredToken]]:
        return JsonDocument(self._store, "tokens", list[_StoredToken])


def _generate_token() -> str:
    return f"armful_{secrets.token_urlsafe(32)}"


def hash_token(token: str) -> str:
    """Return the form in which the store holds `token`."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
