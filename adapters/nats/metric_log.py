"""Metric buckets in JetStream: a checkpoint, plus each partition's later increments."""

import asyncio
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct

from armful.adapters.nats.encoding import ChunkedSubject, compress
from armful.adapters.nats.stream import FencedError, StoredMessage, Stream
from armful.engine.core.buckets import (
    Buckets,
    Metrics,
    add_metrics,
    get_bucket_start,
    get_bucket_width,
    merge_buckets,
)
from armful.engine.core.compression import decompress_bytes

_INCREMENT_PREFIX = "increment."


class Increment(Struct, array_like=True):
    """The metrics of a partition's device records, from the previous increment's `watermark` on."""

    watermark: int
    """The sequence number, in the state stream, of the last record that is included."""
    buckets_by_app: dict[str, Buckets]
    write_id: bytes = msgspec.field(default_factory=lambda: secrets.token_bytes(8))
    """Makes the write unique, for compare-and-swap."""


class _Checkpoint(Struct, array_like=True):
    cursor: int = 0
    """The sequence number of the last increment that is included."""
    buckets_by_app: dict[str, dict[int, bytes]] = {}
    """Buckets stay encoded, which takes a tenth of the memory."""
    watermarks: dict[int, int] = {}
    """By partition, that of the last increment that is included."""
    write_ids: dict[int, bytes] = {}
    """Likewise. NATS 2.9 can store a retried write twice."""
    imported_states: list[str] = []
    """The ids of the single-machine states whose metrics are included."""


_decode_increment = msgspec.msgpack.Decoder(Increment).decode
_decode_metrics = msgspec.msgpack.Decoder(Metrics).decode


class MetricLog:
    """Reads and writes the metrics stream. It caches what it has read."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._checkpoints = ChunkedSubject(stream, "checkpoint")
        self._totals, self._checkpoint_sequence = _Checkpoint(), 0
        self._lock = asyncio.Lock()

    async def read_watermark(self, partition: int) -> tuple[int, int] | None:
        """Return the watermark and the sequence number of the partition's last increment."""
        subject = self._get_subject(partition)
        if (message := await self._stream.get_last_message(subject.subject)) is None:
            return None
        return (await self._read_increment(message)).watermark, message.sequence

    async def append(self, partition: int, increment: Increment, expected_sequence: int) -> int:
        """Append `increment` by compare-and-swap, and return its sequence number. Idempotent."""
        return await self._get_subject(partition).write(compress(increment), expected_sequence)

    async def list_metrics(self, app: str, start: float, end: float, resolution: int) -> Buckets:
        """Implement `Store.list_metrics`."""
        async with self._lock:
            await self._synchronize()
            buckets = self._totals.buckets_by_app.get(app, {})
            selected = (each for each in buckets if start <= each < end)
            return merge_buckets(((i, _decode_metrics(buckets[i])) for i in selected), resolution)

    async def read_all_buckets(self) -> tuple[Iterator[tuple[str, int, Metrics]], dict[int, int]]:
        """Return every bucket as (app, start, metrics), and the partitions' matching watermarks."""
        async with self._lock:
            await self._synchronize()
            return (
                (app, start, _decode_metrics(data))
                for app, buckets in self._totals.buckets_by_app.items()
                for start, data in buckets.items()
            ), self._totals.watermarks

    async def import_buckets(self, state_id: str, buckets_by_app: Mapping[str, Buckets]) -> None:
        """Add the metrics of the single-machine state `state_id`, unless they were added before."""
        async with self._lock:
            await self._synchronize()
            while state_id not in self._totals.imported_states:
                self._totals.imported_states.append(state_id)
                self._add_buckets(buckets_by_app)
                await self._write_checkpoint()
                await self._synchronize()

    async def compact(self, now: float, partition_count: int) -> None:
        """Coarsen old buckets into a new checkpoint, and delete the increments that it includes."""
        async with self._lock:
            await self._synchronize()
            for app, buckets in self._totals.buckets_by_app.items():
                for start in list(buckets):
                    coarse_start = get_bucket_start(start, get_bucket_width(now - start))
                    if coarse_start != start:
                        metrics = _decode_metrics(buckets.pop(start))
                        self._add_buckets({app: {coarse_start: metrics}})
            cursor = self._totals.cursor
            if not await self._write_checkpoint():
                return
        for subject in (self._checkpoints, *map(self._get_subject, range(partition_count))):
            # A partition's last increment stays, as it holds the watermark. It is read first, so
            # that it cannot be one that follows an increment beyond the checkpoint.
            last = await self._stream.get_last_message(subject.subject)
            if retained := await self._stream.get_next_message(subject.subject, cursor) or last:
                await subject.truncate(retained)

    async def _write_checkpoint(self) -> bool:
        """Store the cached totals unless another checkpoint came first. This clears the cache."""
        totals, sequence = self._totals, self._checkpoint_sequence
        self._totals, self._checkpoint_sequence = _Checkpoint(), 0
        with suppress(FencedError):
            await self._checkpoints.write(compress(totals), sequence)
            return True
        return False

    async def _synchronize(self) -> None:
        await self._load_newer_checkpoint()
        while True:
            async for messages, cursor in self._stream.iter_pages(self._totals.cursor):
                increments = [
                    (message.subject, await self._read_increment(message))
                    for message in messages
                    if message.subject.startswith(_INCREMENT_PREFIX)
                ]
                for subject, increment in increments:
                    partition = int(subject.removeprefix(_INCREMENT_PREFIX))
                    if self._totals.write_ids.get(partition) != increment.write_id:
                        self._add_buckets(increment.buckets_by_app)
                    self._totals.watermarks[partition] = increment.watermark
                    self._totals.write_ids[partition] = increment.write_id
                self._totals.cursor = cursor
            if not await self._load_newer_checkpoint():  # its compaction may have deleted some
                return

    async def _load_newer_checkpoint(self) -> bool:
        subject, is_loaded = self._checkpoints.subject, False
        while message := await self._stream.get_next_message(subject, self._checkpoint_sequence):
            data, _ = await self._checkpoints.read(message)
            self._totals = msgspec.msgpack.decode(decompress_bytes(data), type=_Checkpoint)
            self._checkpoint_sequence, is_loaded = message.sequence, True
        return is_loaded

    def _add_buckets(self, buckets_by_app: Mapping[str, Buckets]) -> None:
        for app, increments in buckets_by_app.items():
            buckets = self._totals.buckets_by_app.setdefault(app, {})
            for start, metrics in increments.items():
                total = _decode_metrics(buckets[start]) if start in buckets else {}
                add_metrics(total, metrics)
                buckets[start] = msgspec.msgpack.encode(total)

    async def _read_increment(self, message: StoredMessage) -> Increment:
        data, _ = await ChunkedSubject(self._stream, message.subject).read(message)
        return _decode_increment(decompress_bytes(data))

    def _get_subject(self, partition: int) -> ChunkedSubject:
        return ChunkedSubject(self._stream, f"{_INCREMENT_PREFIX}{partition}")
