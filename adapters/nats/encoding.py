"""How values and names are encoded in JetStream messages and subjects."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import Struct

from armful.adapters.nats.stream import StoredMessage, Stream
from armful.engine.core.compression import compress_bytes
from armful.engine.ports import StoreUnavailableError


class MissingChunkError(StoreUnavailableError):
    """A large value was replaced or pruned while it was being read."""


class _Manifest(Struct, array_like=True, tag=1):
    """Stands for a value that exceeds one message, and whose chunks were written before it."""

    digest: str
    chunk_count: int


_MANIFEST_PREFIX = b"\x93\x01"  # no other stored value is a 3-element array that starts with 1


def encode_token(*names: str) -> str:
    """Encode `names` as one subject token without wildcards. Only the last can contain "/"."""
    return urlsafe_b64encode("/".join(names).encode()).decode()


def decode_token(token: str, name_count: int) -> list[str]:
    """Invert `encode_token` for `name_count` names."""
    return urlsafe_b64decode(token).decode().split("/", name_count - 1)


def compress(value: Any) -> bytes:
    """Return `value` as compressed MessagePack."""
    return compress_bytes(msgspec.msgpack.encode(value))


class ChunkedSubject:
    """A subject whose values may exceed `max_payload`. Each is still written atomically."""

    def __init__(self, stream: Stream, subject: str, chunk_prefix: str | None = None) -> None:
        self._stream, self.subject = stream, subject
        self._chunk_prefix = chunk_prefix or f"chunk.{subject}"

    async def write(self, data: bytes, expected_sequence: int | None = None) -> int:
        """Append `data` and return its sequence; by compare-and-swap if a sequence is expected."""
        data = await self.write_chunks(data)
        if expected_sequence is None:
            return await self._stream.publish(self.subject, data)
        return await self._stream.compare_and_swap(self.subject, data, expected_sequence)

    async def write_chunks(self, data: bytes) -> bytes:
        """Return the message for the value `data`: itself, or the manifest of its new chunks."""
        chunk_size = self._stream.connection.max_payload // 2  # a read returns base64
        if len(data) <= chunk_size:
            return data
        offsets = range(0, len(data), chunk_size)
        digest = blake2b(data + msgspec.msgpack.encode(chunk_size), digest_size=16).hexdigest()
        for index, offset in enumerate(offsets):
            chunk = data[offset : offset + chunk_size]
            await self._stream.publish(f"{self._chunk_prefix}.{digest}.{index}", chunk)
        return msgspec.msgpack.encode(_Manifest(digest, len(offsets)))

    async def read(self, message: StoredMessage) -> tuple[bytes, int]:
        """Return the value of `message`, and the lowest sequence number that it occupies."""
        if not message.data.startswith(_MANIFEST_PREFIX):
            return message.data, message.sequence
        manifest = msgspec.msgpack.decode(message.data, type=_Manifest)
        chunks = []
        for index in range(manifest.chunk_count):
            subject = f"{self._chunk_prefix}.{manifest.digest}.{index}"
            if (chunk := await self._stream.get_last_message(subject)) is None:
                raise MissingChunkError(
                    f"{self._stream.name}: {self.subject} was deleted during a read. Try again."
                )
            chunks.append(chunk)
        first_sequence = min(message.sequence, *(chunk.sequence for chunk in chunks))
        return b"".join(chunk.data for chunk in chunks), first_sequence

    async def truncate(self, retained: StoredMessage) -> None:
        """Delete the values before the message `retained`, with their chunks."""
        _, first_sequence = await self.read(retained)
        await self._stream.purge(self.subject, retained.sequence)
        await self.purge_chunks(first_sequence)

    async def purge_chunks(self, before: int | None = None) -> None:
        """Delete all chunks, or those with a sequence number below `before`."""
        if await self._stream.list_subjects(f"{self._chunk_prefix}.>"):
            await self._stream.purge(f"{self._chunk_prefix}.>", before)
