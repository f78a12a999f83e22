"""The `FleetExchange` port: partitions broadcast their absolute fleet totals over core NATS.

A total is derived from the partition's stored devices, so it needs no storage. A receiver keeps one
total for each partition and replaces it, so no failover or retry counts a device twice.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct
from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from armful.adapters.nats.connection import Connection, TransientRequestError
from armful.adapters.nats.partition_lock import PartitionLock

_SUBJECT = "armful-fleet"
_MIN_INTERVAL_SECONDS = 3.0
_REPEAT_INTERVAL_SECONDS = 30.0  # core NATS can drop a message

Totals = Mapping[str, bytes]


class _Chunk(Struct, array_like=True):
    partition: int
    lock_revision: int
    """Orders the holders of the partition, so that a replaced worker's total is ignored."""
    index: int
    count: int
    data: bytes


class FleetBroadcast:
    """One worker's copy of every partition's totals."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._client: Client | None = None
        self._totals: dict[int, Totals] = {}
        self._lock_revisions: dict[int, int] = {}
        self._partial_totals: dict[tuple[int, int], list[bytes]] = {}
        self.repeat_request_time = 0.0
        """When a worker last connected, and so needed all totals again (monotonic seconds)."""

    def create_exchange(self, lock: PartitionLock) -> "PartitionExchange":
        """Return the port for the engine that holds `lock`."""
        return PartitionExchange(self, lock)

    def get_other_totals(self, partition: int) -> dict[str, list[bytes]]:
        """Return by pool the latest totals of all partitions but `partition`."""
        by_pool: dict[str, list[bytes]] = {}
        for other_partition, totals in sorted(self._totals.items()):
            if other_partition != partition:
                for pool, total in totals.items():
                    by_pool.setdefault(pool, []).append(total)
        return by_pool

    async def subscribe(self) -> Client:
        """Subscribe if the connection is new, and ask the other workers for their totals."""
        client = await self._connection.get_client()
        if client is not self._client:
            self._client = client
            await client.subscribe(_SUBJECT, cb=self._receive)
            await client.publish(_SUBJECT)
        return client

    async def publish(self, partition: int, lock_revision: int, totals: Totals) -> None:
        client, data = await self.subscribe(), msgspec.msgpack.encode(totals)
        chunk_size = self._connection.max_payload // 2
        offsets = range(0, len(data), chunk_size)
        for index, offset in enumerate(offsets):
            chunk_data = data[offset : offset + chunk_size]
            chunk = _Chunk(partition, lock_revision, index, len(offsets), chunk_data)
            await client.publish(_SUBJECT, msgspec.msgpack.encode(chunk))

    async def _receive(self, message: Msg) -> None:
        if not message.data:
            self.repeat_request_time = time.monotonic()
            return
        chunk = msgspec.msgpack.decode(message.data, type=_Chunk)
        if chunk.lock_revision < self._lock_revisions.get(chunk.partition, 0):
            return
        self._lock_revisions[chunk.partition] = chunk.lock_revision
        key = (chunk.partition, chunk.lock_revision)
        previous = self._partial_totals.pop(key, [])
        chunks = [*previous, chunk.data] if chunk.index else [chunk.data]
        if len(chunks) != chunk.index + 1:
            return  # a chunk was dropped
        if len(chunks) < chunk.count:
            self._partial_totals[key] = chunks
        else:
            data = b"".join(chunks)
            self._totals[chunk.partition] = msgspec.msgpack.decode(data, type=dict[str, bytes])


class PartitionExchange:
    """The `FleetExchange` of one partition's engine."""

    def __init__(self, broadcast: FleetBroadcast, lock: PartitionLock) -> None:
        self._broadcast, self._partition = broadcast, lock.partition
        self._lock_revision = lock.revision
        self._published: Totals | None = None
        self._publish_time = float("-inf")

    async def exchange(self, local: Totals) -> Mapping[str, Sequence[bytes]]:
        now = time.monotonic()
        interval = _REPEAT_INTERVAL_SECONDS if local == self._published else _MIN_INTERVAL_SECONDS
        is_requested = self._broadcast.repeat_request_time > self._publish_time
        with suppress(TransientRequestError, errors.Error, OSError):  # the next call retries
            await self._broadcast.subscribe()
            if is_requested or now - self._publish_time >= interval:
                await self._broadcast.publish(self._partition, self._lock_revision, local)
                self._published, self._publish_time = dict(local), now
        return self._broadcast.get_other_totals(self._partition)
