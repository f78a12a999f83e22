"""What a device keeps across a reboot, apart from its events."""

from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

import msgspec
from msgspec import Struct, field

from armful.adapters.common.directories import replace_file


class SavedState(Struct):
    """A stored format: keep the encoded names, and add fields only with defaults."""

    decision: msgspec.Raw = msgspec.Raw(b"null")
    pick_count: int = field(default=0, name="picks")
    dropped_count: int = field(default=0, name="shed")
    controller_state: Any = field(default=None, name="own")
    clock_corrections: dict[str, int] = {}
    fault: str = ""
    """The latest fault that was spooled, which the next boot must clear."""


class StateFile:
    def __init__(self, directory: Path) -> None:
        self._path = directory / "memory.json"
        self._lock = Lock()
        self._content = b""
        self._is_closed = False

    def read(self) -> SavedState:
        """Return the saved state, or an empty one. Raises `ValueError` if it is damaged."""
        if not self._path.exists():
            return SavedState()
        return msgspec.json.decode(self._path.read_bytes(), type=SavedState)

    def differs_from(self, content: bytes) -> bool:
        return content != self._content

    def write(self, content: bytes, is_final: bool = False) -> None:
        """Replace the file durably, from any thread. Writes after the final one are ignored."""
        with self._lock:
            if not self._is_closed and self.differs_from(content):
                with suppress(OSError):  # the spool reports a full disk
                    replace_file(self._path, content, durable=True)
                    self._content = content
            self._is_closed |= is_final
