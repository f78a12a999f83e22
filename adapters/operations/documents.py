"""Typed JSON documents in the store, updated by compare-and-swap."""

import zlib
from collections.abc import AsyncIterator
from itertools import count
from typing import Generic, TypeVar

import msgspec

from armful.engine.ports import Store, StoreUnavailableError

T = TypeVar("T")

_MAX_WRITE_ATTEMPTS = 50


class JsonDocument(Generic[T]):
    """The document `name`, holding a `value_type`. Compressed, since NATS limits its size."""

    def __init__(self, store: Store, name: str, value_type: type[T]) -> None:
        self._store, self._name, self._value_type = store, name, value_type
        self._revision = 0

    async def read(self) -> T | None:
        """Return the stored value, or None if the document does not exist."""
        document = await self._store.get_document(self._name)
        self._revision = document.revision if document else 0
        if document is None:
            return None
        return msgspec.json.decode(zlib.decompress(document.body), type=self._value_type)

    async def write(self, value: T) -> bool:
        """Store `value` and return True, unless the document changed since this object read it."""
        content = zlib.compress(msgspec.json.encode(value))
        return await self._store.put_document(self._name, content, self._revision)

    async def read_until_written(self) -> AsyncIterator[T | None]:
        """Yield the current value for each attempt. The caller leaves the loop once it writes."""
        for attempt in count(1):
            yield await self.read()
            if attempt == _MAX_WRITE_ATTEMPTS:
                raise StoreUnavailableError(
                    f"{attempt} concurrent writes to {self._name!r} came first. Try again."
                )
