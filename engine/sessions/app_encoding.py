"""The stored form of an app's config."""

from functools import lru_cache
from typing import Any
from zlib import crc32

import msgspec

from armful.engine.core.app import App


def encode_app(app: App) -> bytes:
    """Return the canonical encoding of `app`. Equal configs have equal encodings."""
    return msgspec.msgpack.encode(app, order="deterministic")


@lru_cache(maxsize=1024)
def compute_config_digest(config: bytes) -> int:
    """Return the digest by which a summary identifies the encoded app `config`."""
    return crc32(config)


@lru_cache(maxsize=1024)
def decode_app(config: bytes, app_type: type[App]) -> tuple[bytes, Any]:
    """Return the canonical encoding of `config` and its app, both shared by all devices.

    A config that an earlier release stored lacks newer fields, so it is encoded again.
    """
    app = msgspec.msgpack.decode(config, type=app_type)
    canonical = encode_app(app)
    return (config if canonical == config else canonical), app
