"""The file format of exported device histories: JSON Lines, optionally gzipped."""

import gzip
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from armful.engine.core.ledger import Ledger
from armful.engine.ports import DeviceKey, Entry, Store
from armful.engine.protocol.errors import ArmfulError

FORMAT = 2
_HEADER_PREFIX = b'{"armful_history":'
_BINARY_KINDS = ("checkpoint", "configure", "fleet")


class HistoryLine(Struct, omit_defaults=True):
    """An entry of a device's log or, as its last line, the resulting ledger."""

    app: str
    device: str
    kind: str
    at: float = 0.0
    text: str | None = None
    base64: bytes | None = None
    ledger: Ledger | None = None

    @property
    def entry(self) -> Entry:
        """The log entry of this line."""
        payload = self.base64 or (self.text or "").encode()
        return msgspec.convert((self.at, self.kind, payload), Entry)


def build_history_header() -> bytes:
    """Return the first line of a history file."""
    return b"%b%d}\n" % (_HEADER_PREFIX, FORMAT)


async def iter_history_lines(store: Store, key: DeviceKey) -> AsyncIterator[bytes]:
    """Yield the lines of one device's history."""
    initial_summary = await store.get_summary(key)
    async for entry in store.iter_history(key):
        line = HistoryLine(*key, entry.kind, entry.timestamp, base64=entry.payload)
        if entry.kind not in _BINARY_KINDS:
            with suppress(UnicodeError):
                line.text, line.base64 = entry.payload.decode(), None
        yield msgspec.json.encode(line) + b"\n"
    # After a concurrent commit, no stored ledger matches exactly these entries.
    if initial_summary and initial_summary == await store.get_summary(key):
        yield (
            msgspec.json.encode(HistoryLine(*key, "ledger", ledger=initial_summary.ledger)) + b"\n"
        )


def _open_history(path: Path) -> IO[bytes] | gzip.GzipFile:
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"  # standard input has no file extension
    return gzip.open(path) if is_gzipped else path.open("rb")


def is_history(path: Path) -> bool:
    """Return whether the file at `path` starts with a history header."""
    with suppress(OSError, EOFError):
        if path.is_file():
            with _open_history(path) as file:
                return file.read(len(_HEADER_PREFIX)) == _HEADER_PREFIX
    return False


def reject_history(path: Path, attempt: str = "score another policy") -> None:
    """Raise if `path` is a history, which cannot be used for `attempt`."""
    if is_history(path):
        raise ArmfulError(
            f"{path} is a live device's history. It holds only the losses of the arms that were "
            f"hosted, so it cannot {attempt}: other decisions would need unobserved losses. "
            "Replay it with no options, or record a trace with every arm's loss."
        )


def read_history(path: Path) -> Iterator[tuple[int, HistoryLine]]:
    """Yield each line of the history at `path`, with its line number."""
    decode = msgspec.json.Decoder(HistoryLine).decode
    line_number = 1
    try:
        with _open_history(path) as file:
            header_fields = msgspec.json.decode(file.readline(), type=dict[str, int])
            if header_fields["armful_history"] > FORMAT:
                raise ArmfulError(f"{path} was written by a newer Armful. Upgrade to read it.")
            for line_number, line in enumerate(file, 2):
                if line.strip():
                    yield line_number, decode(line)
    except (ValueError, EOFError) as error:
        raise ArmfulError(
            f"{path}, line {line_number}: {error}. Export the history again."
        ) from None
