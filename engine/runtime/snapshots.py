"""The stored form of a session.

A snapshot starts with its format number and a compression flag, one byte each. Format 1 has no
such header: it starts with a MessagePack map marker.
"""

from typing import Any

import msgspec

from armful.engine.core.compression import compress_bytes, decompress_bytes
from armful.engine.hosting.session import HostingSession
from armful.engine.runtime.format_1 import migrate_format_1
from armful.engine.sessions.session import AnySession
from armful.engine.staged.session import StagedSession

SNAPSHOT_FORMAT = 2

_MIN_COMPRESSED_BYTES = 4 << 10
_MIN_MAP_MARKER = 0x80

_decoder: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(HostingSession | StagedSession)


def get_snapshot_format(snapshot: bytes) -> int:
    """Return the format number of `snapshot`."""
    return snapshot[0] if snapshot and snapshot[0] < _MIN_MAP_MARKER else 1


def save_session(session: AnySession) -> bytes:
    """Return a snapshot of `session` in the current format."""
    body = msgspec.msgpack.encode(session)
    if len(body) >= _MIN_COMPRESSED_BYTES:
        return bytes((SNAPSHOT_FORMAT, 1)) + compress_bytes(body)
    return bytes((SNAPSHOT_FORMAT, 0)) + body


def restore_session(snapshot: bytes) -> AnySession:
    """Return the session in `snapshot`, of any format, or raise `msgspec.DecodeError`."""
    version = get_snapshot_format(snapshot)
    if version > SNAPSHOT_FORMAT:
        raise msgspec.DecodeError(f"snapshot format {version} needs a newer Armful")
    try:
        if version == 1:
            body = migrate_format_1(snapshot)
        else:
            body = decompress_bytes(snapshot[2:]) if snapshot[1] else snapshot[2:]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise msgspec.DecodeError(f"the snapshot is corrupt: {error!r}") from None
    session: AnySession = _decoder.decode(body)
    return session
