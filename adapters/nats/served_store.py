"""The store for a running engine: polls cost no request, and maintenance never blocks."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import structlog

from armful.adapters.nats.cluster import Cluster
from armful.adapters.nats.label_journal import LabelJournal
from armful.adapters.nats.partition_lock import PartitionLock
from armful.adapters.nats.partition_store import PartitionStore
from armful.adapters.nats.tasks import run_until_first_completed
from armful.engine.core.buckets import BUCKET_SECONDS
from armful.engine.ports import MatchedLabel, OperatorCommand, StoreUnavailableError

log = structlog.get_logger()

_PRUNE_INTERVAL_SECONDS = 10.0
_EXPIRY_INTERVAL_SECONDS = 30.0
_COMPACTION_INTERVAL_SECONDS = 300.0
_LOCK_REWRITE_SECONDS = 600.0  # NATS 2.9 tracks every deletion since a stream's oldest message
_PRUNE_IDLE_RATIO = 20.0


class ServedStore(PartitionStore):
    """Await `open`, then keep `run_maintenance` running beside the engine."""

    def __init__(self, cluster: Cluster, lock: PartitionLock, journal: LabelJournal) -> None:
        super().__init__(cluster, lock, journal)
        self._may_have_commands = True
        self._retention: tuple[float, int] | None = None
        self._journal_cursor = 0
        """The index has no label for this partition until it has passed this sequence number."""

    async def open(self) -> None:
        await super().open()
        # Until the index has read this far, it lists labels that earlier holders applied.
        self._journal_cursor = (await self.cluster.labels.get_state()).last_seq - 1

    async def run_maintenance(self) -> None:
        """Flush the outbox, prune history, and expire old data. Raises only `FencedError`."""
        jobs = [
            _repeat_job(self.outbox.flush, BUCKET_SECONDS),
            _repeat_job(self.lock.renew, _LOCK_REWRITE_SECONDS),
            _repeat_job(self._prune_history, _PRUNE_INTERVAL_SECONDS, _PRUNE_IDLE_RATIO),
        ]
        if self.lock.partition == 0:
            jobs.append(_repeat_job(self._expire_labels, _EXPIRY_INTERVAL_SECONDS))
            jobs.append(_repeat_job(self._compact_metrics, _COMPACTION_INTERVAL_SECONDS))
        await run_until_first_completed(*jobs)

    def notify_command(self) -> None:
        """Make the next `list_commands` read the control stream."""
        self._may_have_commands = True

    async def list_commands(self) -> list[OperatorCommand]:
        if not self._may_have_commands:
            return []
        self._may_have_commands = False
        try:
            commands = await super().list_commands()
        except StoreUnavailableError:
            self._may_have_commands = True
            raise
        self._may_have_commands |= bool(commands)
        return commands

    async def list_matched_labels(self, limit: int) -> list[MatchedLabel]:
        """Read the local index only. The worker keeps it synchronized, and reports its errors."""
        if (cursor := self._journal.index.cursor) <= max(self._journal_cursor, 0):
            return []
        try:
            labels = await self._journal.list_matched(limit, self._partitions)
        except StoreUnavailableError:
            return []
        if not labels:
            self._journal_cursor = cursor
        return labels

    async def prune(self, before: float, max_bytes: int) -> None:
        """Set the limits for `run_maintenance`."""
        self._retention = (before, max_bytes)

    async def expire_predictions(self, now: float) -> None:
        """Do nothing: the `run_maintenance` of partition 0 expires for the whole cluster."""

    async def _prune_history(self) -> None:
        if self._retention:
            await super().prune(*self._retention)

    async def _expire_labels(self) -> None:
        await self._journal.expire(time.time())

    async def _compact_metrics(self) -> None:
        await self._metric_log.compact(time.time(), self.cluster.partition_count)


async def _repeat_job(
    job: Callable[[], Awaitable[None]], interval: float, idle_ratio: float = 0.0
) -> None:
    """Run `job` after each `interval` seconds, or `idle_ratio` times its duration if longer."""
    duration = 0.0
    while True:
        await asyncio.sleep(max(interval, duration * idle_ratio))
        start_time = time.monotonic()
        try:
            await job()
        except StoreUnavailableError as error:
            log.warning("background job failed", job=job.__name__, reason=str(error))
        duration = time.monotonic() - start_time
