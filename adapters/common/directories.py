"""Directory locks, atomic file replacement and `fsync`."""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path

from armful.engine.protocol.errors import ArmfulError

STANDARD_INPUT = Path("-")


class DirectoryLockedError(ArmfulError):
    """Another process holds the directory's lock."""


def lock_directory(directory: Path, locked_message: str) -> sqlite3.Connection:
    """Create `directory` with mode 0700, and lock it until the returned connection is closed.

    The lock is an open SQLite transaction, which is portable and is released when the process
    dies. Raises `DirectoryLockedError(locked_message)` if another process holds it.
    """
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        lock = sqlite3.connect(
            directory / "lock", isolation_level=None, timeout=1, check_same_thread=False
        )
        lock.execute("PRAGMA journal_mode = OFF")
        lock.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            raise DirectoryLockedError(locked_message) from None
        raise ArmfulError(f"{directory}: {error}") from None
    return lock


def replace_file(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Replace `path` atomically. With `durable`, a power cut leaves the old or the new content."""
    temporary_path = path.with_suffix(".partial")
    with temporary_path.open("wb") as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    temporary_path.replace(path)


def sync_path(path: Path) -> None:
    """Call `fsync` on a file or directory, unless it is gone or the platform cannot sync it."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
