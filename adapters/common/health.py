"""An engine's health report, and the file and store document through which `status` reads it."""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from armful.engine.ports import Store

HEALTH_DOCUMENT = "engine-health"
"""The store document with the latest change of health. It outlasts the engine."""

_FILE_NAME = "health.json"
_FILE_BYTES = 16 << 10
_EXPIRY_SECONDS = 10.0
_READ_ATTEMPT_COUNT = 3


class Health(msgspec.Struct):
    at: float
    """The time of the report, in seconds since the Unix epoch."""
    problems: list[str]
    """The current failures. /health returns 503 unless this is empty."""
    refused_config: str = ""
    """Why the last reload was refused, if it was."""
    pid: int = 0
    """The engine's process id; 0 in a report for a whole cluster."""


def read_health(state_directory: Path) -> Health | None:
    """Return the health of the engine that serves `state_directory`, or None if none runs."""
    for _ in range(_READ_ATTEMPT_COUNT):  # a read can overlap a write
        with suppress(OSError, msgspec.DecodeError):
            health = msgspec.json.decode((state_directory / _FILE_NAME).read_bytes(), type=Health)
            return health if time.time() - health.at < _EXPIRY_SECONDS else None
    return None


async def read_last_health(store: Store) -> Health | None:
    """Return the health that an engine last stored, also if that engine has stopped."""
    document = await store.get_document(HEALTH_DOCUMENT)
    return msgspec.json.decode(document.body, type=Health) if document else None


def write_health(state_directory: Path, health: Health) -> None:
    """Update the health file, which stays current while the store or the event loop is stalled."""
    # Overwriting a padded file needs no free space, so a full disk can be reported.
    with suppress(OSError):
        descriptor = os.open(state_directory / _FILE_NAME, os.O_WRONLY | os.O_CREAT, 0o666)
        with open(descriptor, "wb") as file:
            file.write(msgspec.json.encode(health).ljust(_FILE_BYTES))
            file.truncate()


def remove_health(state_directory: Path) -> None:
    """Delete the health file, so that `read_health` reports no engine."""
    with suppress(OSError):
        (state_directory / _FILE_NAME).unlink()
