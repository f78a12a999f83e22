"""Named documents with compare-and-swap: one subject each, and its sequence is the revision."""

import secrets

import msgspec

from armful.adapters.nats.encoding import (
    ChunkedSubject,
    compress,
    decode_token,
    encode_token,
)
from armful.adapters.nats.stream import FencedError, Stream, gather_all
from armful.engine.core.compression import decompress_bytes
from armful.engine.ports import Document

_PREFIX = "document."
# A random write id distinguishes equal bodies. A body of None is a tombstone, since only a write
# can be conditional.
_decode = msgspec.msgpack.Decoder(tuple[bytes, bytes | None]).decode


class DocumentStore:
    """The document methods of the `Store` port, on a stream that keeps one message a subject."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    async def get_document(self, name: str) -> Document | None:
        body, sequence, _ = await self._read(name)
        return None if body is None else Document(name, body, sequence)

    async def put_document(
        self, name: str, body: bytes | None, revision: int | None = None
    ) -> bool:
        subject = self._get_subject(name)
        data = compress((secrets.token_bytes(8), body))
        while True:
            old_body, old_sequence, old_start = await self._read(name)
            if revision is not None and revision != (0 if old_body is None else old_sequence):
                return False
            try:
                sequence = await self._stream.compare_and_swap_contended(
                    subject.subject, await subject.write_chunks(data), old_sequence
                )
            except FencedError:
                continue
            if old_start < old_sequence:
                await subject.purge_chunks(old_sequence)
            if body is None:
                await self._stream.purge(subject.subject, sequence + 1)
            return True

    async def list_documents(self, prefix: str) -> list[Document]:
        subjects = await self._stream.list_subjects(f"{_PREFIX}*")
        names = (decode_token(subject.removeprefix(_PREFIX), 2)[1] for subject in subjects)
        matching_names = sorted(name for name in names if name.startswith(prefix))
        return list(filter(None, await gather_all(map(self.get_document, matching_names))))

    async def _read(self, name: str) -> tuple[bytes | None, int, int]:
        """Return the body, its sequence number, and the sequence number of its first chunk."""
        subject = self._get_subject(name)
        if (message := await self._stream.get_last_message(subject.subject)) is None:
            return None, 0, 0
        data, start = await subject.read(message)
        return _decode(decompress_bytes(data))[1], message.sequence, start

    def _get_subject(self, name: str) -> ChunkedSubject:
        return ChunkedSubject(self._stream, _PREFIX + encode_token("", name))  # never empty
