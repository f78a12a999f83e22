"""Serialization of a policy's state, without pickle.

Restoring imports nothing, and runs no constructor or `__setstate__` outside the packages that a
policy `trusts`. Two references to one mutable object are restored as references to one object.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from armful.engine.protocol.errors import ArmfulError
from armful.engine.state.reader import Reader
from armful.engine.state.writer import Writer

_VERSION_TAG = "version"


def dump(value: Any, version: int = 1) -> bytes:
    """Encode `value`, recording the policy's state `version`."""
    writer = Writer()
    try:
        node = writer.encode_root(value)
        encoded = msgspec.msgpack.encode(node if version == 1 else [_VERSION_TAG, version, node])
        # msgspec's buffer keeps its spare capacity, and a fleet's states stay in memory.
        return bytes(memoryview(encoded))
    except RecursionError:
        reason = "it is nested too deeply. Use a list instead of a chain of objects"
    except (ArmfulError, UnicodeError) as error:
        reason = str(error)
    location = ".".join(map(str, writer.path)) or "the state"
    raise ArmfulError(f"{location} cannot be saved: {reason}.")


def load(data: bytes, version: int = 1, migrate: Callable[[int, Any], Any] | None = None) -> Any:
    """Decode `data`. If it predates state `version`, return `migrate(stored_version, value)`."""
    try:
        node, stored_version = msgspec.msgpack.decode(data), 1
        if type(node) is list and node[0] == _VERSION_TAG:
            _, stored_version, node = node
        if migrate is None or stored_version == version:
            return Reader().decode(node)
        if stored_version > version:
            raise ArmfulError(f"it has state_version {stored_version}, and the policy {version}")
        return migrate(stored_version, Reader(is_migrating=True).decode(node))
    except ArmfulError as error:
        reason = str(error)
    except Exception as error:  # corrupt data or a changed class can raise any exception
        reason = repr(error)
    raise ArmfulError(
        f"the saved state cannot be restored: {reason}. Restore the policy's earlier code, define "
        "state_version and migrate_state, or restart the device's learning with `armful reset`."
    )
