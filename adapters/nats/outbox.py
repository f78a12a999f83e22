"""Copies predictions, applied labels and metrics from device records to their shared streams.

JetStream has no transaction across subjects. So a commit writes all of these into the device's
record, and they are copied later in batches: the transactional outbox pattern. The partition's
watermark says up to which record that is complete, and a new holder resumes from it.
"""

import asyncio
import time

from armful.adapters.nats.cluster import Cluster
from armful.adapters.nats.device_log import iter_records
from armful.adapters.nats.label_index import DeviceUpdate
from armful.adapters.nats.label_journal import LabelJournal
from armful.adapters.nats.metric_log import Increment, MetricLog
from armful.engine.core.buckets import Buckets, add_metrics
from armful.engine.ports import Change

_MAX_IDLE_SECONDS = 3600.0  # NATS 2.9 tracks every deletion since a stream's oldest message


class PartitionOutbox:
    """The outbox of `partition`. Call `recover` before anything else."""

    def __init__(self, cluster: Cluster, journal: LabelJournal, partition: int) -> None:
        self.partition = partition
        self._cluster, self._journal = cluster, journal
        self._metric_log = MetricLog(cluster.metrics)
        self.recovered_sequence = 0
        """The last record that `recover` covered."""
        self._added_sequence = self._watermark = self._increment_sequence = 0
        self._buckets_by_app: dict[str, Buckets] = {}
        self._unconfirmed: Increment | None = None
        self._flush_time = float("-inf")
        self._lock = asyncio.Lock()

    async def recover(self) -> None:
        """Copy what the previous holder left. Any later flush of that holder is fenced."""
        if stored := await self._metric_log.read_watermark(self.partition):
            self._watermark, self._increment_sequence = stored
            self.advance(self._watermark)
            async for record in iter_records(self._cluster, self.partition, self._watermark):
                self.add(record.decode_change(), record.sequence)
        else:
            self.advance((await self._cluster.state.get_state()).last_seq)
        self.recovered_sequence = self._added_sequence
        await self.flush()

    def add(self, change: Change, sequence: int) -> None:
        """Queue the contents of `change`, which is stored as record `sequence`."""
        app = change.summary.app
        if change.predictions or change.applied_labels:
            device = change.summary.device
            self._journal.queue(
                DeviceUpdate(app, device, change.predictions, change.applied_labels)
            )
        for start, metrics in change.metrics.items():
            add_metrics(self._buckets_by_app.setdefault(app, {}).setdefault(start, {}), metrics)
        self.advance(sequence)

    def advance(self, sequence: int) -> None:
        """Record that every record up to `sequence` has been added, or has nothing to copy."""
        self._added_sequence = max(self._added_sequence, sequence)

    async def flush_through(self, sequence: int) -> None:
        """Flush, unless the records before `sequence` have been copied."""
        if sequence > self._watermark + 1:
            await self.flush()

    async def flush(self) -> None:
        """Copy everything that was added. Raises `FencedError` if there is a new holder."""
        async with self._lock:
            await self._write_increment()  # a failed write is repeated byte for byte
            is_changed = self._added_sequence > self._watermark or self._buckets_by_app
            if is_changed or time.monotonic() - self._flush_time > _MAX_IDLE_SECONDS:
                self._unconfirmed = Increment(self._added_sequence, self._buckets_by_app)
                self._buckets_by_app = {}
                await self._write_increment()

    async def _write_increment(self) -> None:
        if increment := self._unconfirmed:
            await self._journal.flush()  # it is idempotent, so it precedes the watermark
            self._increment_sequence = await self._metric_log.append(
                self.partition, increment, self._increment_sequence
            )
            self._watermark, self._unconfirmed = increment.watermark, None
            self._flush_time = time.monotonic()
