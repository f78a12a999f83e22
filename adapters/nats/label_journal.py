"""Predictions and labels in a cluster: one stream, which every worker replays into an index.

A label names no device, so it cannot be routed to a partition. A subject for each prediction would
cost one request each, and memory on every NATS node.
"""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

from armful.adapters.nats.cluster import Cluster
from armful.adapters.nats.encoding import ChunkedSubject, compress
from armful.adapters.nats.label_index import (
    DeviceUpdate,
    EncodedEntry,
    ExpiryEntry,
    JournalEntry,
    LabelEntry,
    LabelIndex,
    UpdateEntry,
)
from armful.engine.ports import Label, LabelOutcome, MatchedLabel, StoreUnavailableError

_INTERVAL_SECONDS = 1.0
_MAX_QUEUED_BYTES = 1 << 20

_shared_indexes: WeakValueDictionary[str, LabelIndex] = WeakValueDictionary()


class LabelJournal:
    """The journal of `cluster`, for use on that connection's event loop."""

    def __init__(self, cluster: Cluster) -> None:
        self._stream = cluster.labels
        self._entries = ChunkedSubject(cluster.labels, "entry")
        self._address = str(cluster.connection.address)
        self.index = _shared_indexes.get(self._address) or LabelIndex(cluster.partition_count)
        self._queue: list[DeviceUpdate] = []
        self._queued_bytes = 0
        self._locally_applied: list[DeviceUpdate] = []
        self._flush_lock, self._read_lock = asyncio.Lock(), asyncio.Lock()

    def share_index(self) -> None:
        """Make later journals of this process, such as the HTTP thread's, use this one's index."""
        _shared_indexes[self._address] = self.index

    async def run(self, report_problem: Callable[[str], None]) -> None:
        """Flush and synchronize every second. `report_problem` gets each error, or "" for none."""
        while True:
            try:
                await self.synchronize()
            except StoreUnavailableError as error:
                report_problem(f"labels are not being applied: {error}")
            else:
                report_problem("")
            await asyncio.sleep(_INTERVAL_SECONDS)

    def queue(self, update: DeviceUpdate) -> None:
        """Hold `update` for the next flush. It must already be durable in a device record."""
        self._queue.append(update)
        self._queued_bytes += sum(len(each.record) + 32 for each in update.predictions)
        if update.applied_labels:
            self._locally_applied.append(update)

    async def flush_if_full(self) -> None:
        if self._queued_bytes > _MAX_QUEUED_BYTES:
            await self.flush()

    async def flush(self) -> None:
        """Append the queued updates as one entry."""
        async with self._flush_lock:
            if updates := self._queue[:]:
                size = self._queued_bytes
                await self.append(UpdateEntry(updates))
                del self._queue[: len(updates)]
                self._queued_bytes -= size

    async def append(self, entry: JournalEntry) -> None:
        await self._entries.write(compress(entry))

    async def synchronize(self) -> None:
        """Flush, and apply to the index every entry that the stream holds now."""
        await self.flush()
        async with self._read_lock:
            async for messages, cursor in self._stream.iter_pages(self.index.cursor):
                entries = [
                    EncodedEntry(message.sequence, *await self._entries.read(message))
                    for message in messages
                    if message.subject == self._entries.subject
                ]
                await self.index.apply(entries, cursor)

    async def submit_labels(
        self, app: str, labels: Sequence[Label], now: float, expires_at: float
    ) -> list[LabelOutcome]:
        """Implement `Store.submit_labels`. The outcomes follow from the entry's position."""
        request_id = secrets.token_bytes(16)
        self.index.outcomes[request_id] = None
        try:
            await self.flush()
            await self.append(LabelEntry(request_id, app, labels, now, expires_at))
            await self.synchronize()
        finally:
            outcomes = self.index.outcomes.pop(request_id)
        if outcomes is None:
            raise StoreUnavailableError("The labels' outcomes could not be read. Send them again.")
        return outcomes

    async def list_matched(self, limit: int, partitions: Sequence[int]) -> list[MatchedLabel]:
        """Return up to `limit` labels of each app that match a prediction in `partitions`."""
        applied = self._locally_applied[:]
        labels = await self.index.list_matched(limit, partitions, applied)
        marked_ids = set(map(id, applied))
        self._locally_applied = [
            each for each in self._locally_applied if id(each) not in marked_ids
        ]
        return labels

    async def expire(self, now: float) -> None:
        """Expire rows in every replica, and delete the entries that no longer affect any."""
        await self.synchronize()
        if self.index.cursor and await self.index.has_expired_rows(now):
            await self.append(ExpiryEntry(now))
            await self.synchronize()
        if self.index.cursor:
            await self._stream.purge(">", await self.index.pop_obsolete_entries(now))
