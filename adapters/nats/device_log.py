"""A device's state in JetStream: one subject, with one record for each commit.

A record holds everything that its commit did, so the commit is atomic. It is appended by
compare-and-swap on the previous record, so the log cannot fork, whoever else is writing.
"""

from collections.abc import AsyncIterator, Sequence

import msgspec
from msgspec import Struct

from armful.adapters.nats.cluster import Cluster
from armful.adapters.nats.encoding import (
    ChunkedSubject,
    compress,
    decode_token,
    encode_token,
)
from armful.adapters.nats.stream import StoredMessage, gather_all
from armful.engine.core.buckets import Buckets
from armful.engine.core.compression import decompress_bytes
from armful.engine.ports import (
    Change,
    DeviceKey,
    Entry,
    PendingPrediction,
    StoredSession,
    StoreUnavailableError,
    Summary,
)


class LogHead(Struct, gc=False):
    """The end of a log: what a writer must know to append to it."""

    chain: tuple[int, ...] = ()
    """Sequence numbers, from the record with the latest snapshot to the last record."""
    last_command_id: int = 0

    @property
    def sequence(self) -> int:
        return self.chain[-1] if self.chain else 0


class _Body(Struct, array_like=True, gc=False):
    entries: list[Entry]
    snapshot: bytes | None
    predictions: Sequence[PendingPrediction] = ()
    applied_labels: Sequence[str] = ()
    metrics: Buckets = {}


class Record(Struct, array_like=True, tag=0):
    """One commit of one device. Fields are stored by position."""

    summary: Summary
    at: float
    previous_sequence: int
    base_chain: tuple[int, ...]
    """The chain before this record. Empty if the record has a snapshot."""
    last_command_id: int
    """The id of the last operator command applied to the device."""
    body: bytes
    sequence: int = 0
    """Set when the record is read."""

    @property
    def head(self) -> LogHead:
        return LogHead((*self.base_chain, self.sequence), self.last_command_id)

    def decode_change(self) -> Change:
        body = _decode_body(decompress_bytes(self.body))
        return Change(self.summary, *msgspec.structs.astuple(body))


_decode_record = msgspec.msgpack.Decoder(Record).decode
_decode_body = msgspec.msgpack.Decoder(_Body).decode


class DeviceLog:
    """The log of the device `key`."""

    def __init__(self, cluster: Cluster, key: DeviceKey) -> None:
        self._stream, self._key = cluster.state, key
        suffix = f"{cluster.get_partition(key)}.{encode_token(*key)}"
        self._records = ChunkedSubject(cluster.state, f"log.{suffix}", f"part.{suffix}")

    async def append(self, change: Change, head: LogHead, command_id: int = 0) -> LogHead:
        """Append `change`, which applies commands up to `command_id`, and return the new head.

        Raises `FencedError` unless the log ends at `head`. The call is idempotent.
        """
        body = _Body(
            change.entries,
            change.snapshot,
            change.predictions,
            change.applied_labels,
            change.metrics,
        )
        record = Record(
            change.summary,
            change.entries[-1].timestamp,
            head.sequence,
            head.chain if change.snapshot is None else (),
            max(head.last_command_id, command_id),
            compress(body),
        )
        record.sequence = await self._records.write(msgspec.msgpack.encode(record), head.sequence)
        return record.head

    async def get_last_record(self) -> Record | None:
        message = await self._stream.get_last_message(self._records.subject)
        return await self._decode(message) if message else None

    async def get_next_record(self, after: int = 0) -> Record | None:
        """Return the first record with a sequence number over `after`."""
        message = await self._stream.get_next_message(self._records.subject, after)
        return await self._decode(message) if message else None

    async def read_session(self, last: Record) -> StoredSession:
        """Return the latest snapshot up to the record `last`, and the entries after it."""
        records = [*await gather_all(map(self._get_record, last.base_chain)), last]
        first, *later = (record.decode_change() for record in records)
        assert first.snapshot is not None
        tail = [entry for change in later for entry in change.entries]
        return StoredSession(first.snapshot, tail)

    async def iter_changes(self, last: Record, watermark: int = 0) -> AsyncIterator[Change]:
        """Yield the retained changes up to `last`, starting with a checkpoint.

        Predictions, applied labels and metrics are left out up to the sequence number `watermark`.
        """
        previous: Record | None = None
        is_started = False
        while previous is None or previous.sequence < last.sequence:
            record = await self.get_next_record(previous.sequence if previous else 0)
            if record is None:
                raise self._create_pruned_error()
            previous, predecessor = record, previous
            if predecessor and record.previous_sequence == predecessor.previous_sequence:
                continue  # a retried write that NATS 2.9 stored twice
            if predecessor and is_started and record.previous_sequence != predecessor.sequence:
                raise self._create_pruned_error()
            change = record.decode_change()
            if not is_started:
                if change.snapshot is None:
                    continue  # the remainder of a chain that is being pruned
                if change.entries[0].kind != "checkpoint":
                    change.entries = [Entry(record.at, "checkpoint", change.snapshot)]
            is_started = True
            if record.sequence <= watermark:
                change = Change(change.summary, change.entries, change.snapshot)
            yield change

    async def truncate(self, retained: Record) -> None:
        """Delete the records before the snapshot on which `retained` builds."""
        start = await self._get_record(retained.base_chain[0]) if retained.base_chain else retained
        await self._stream.purge(self._records.subject, start.sequence)
        await self._records.purge_chunks(start.previous_sequence + 1)

    async def delete(self) -> None:
        await self._stream.purge(self._records.subject)
        await self._records.purge_chunks()

    async def _get_record(self, sequence: int) -> Record:
        if (message := await self._stream.get_message(sequence)) is None:
            raise self._create_pruned_error()
        return await self._decode(message)

    async def _decode(self, message: StoredMessage) -> Record:
        record = _decode_record((await self._records.read(message))[0])
        record.sequence = message.sequence
        return record

    def _create_pruned_error(self) -> StoreUnavailableError:
        app, device = self._key
        return StoreUnavailableError(
            f"The log of device {device!r} of app {app!r} was pruned during a read. Try again."
        )


async def list_device_keys(cluster: Cluster, partition: int) -> list[DeviceKey]:
    """Return the sorted keys of the devices stored in `partition`."""
    return sorted(map(_parse_key, await cluster.state.list_subjects(f"log.{partition}.*")))


async def iter_records(cluster: Cluster, partition: int, after: int) -> AsyncIterator[Record]:
    """Yield the records of all devices of `partition` with a sequence number over `after`."""
    previous_sequences: dict[str, int] = {}
    while message := await cluster.state.get_next_message(f"log.{partition}.*", after):
        record = await DeviceLog(cluster, _parse_key(message.subject))._decode(message)
        if previous_sequences.get(message.subject) != record.previous_sequence:  # not a duplicate
            yield record
        after, previous_sequences[message.subject] = message.sequence, record.previous_sequence


def _parse_key(subject: str) -> DeviceKey:
    app, device = decode_token(subject.rpartition(".")[2], 2)
    return app, device
