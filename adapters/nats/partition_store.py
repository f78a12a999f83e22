"""The `Store` port over one partition, for the holder of its lock."""

from collections.abc import Sequence

from armful.adapters.nats.cluster import Cluster
from armful.adapters.nats.commands import delete_command, list_pending_commands
from armful.adapters.nats.device_log import DeviceLog, LogHead
from armful.adapters.nats.encoding import encode_token
from armful.adapters.nats.label_journal import LabelJournal
from armful.adapters.nats.outbox import PartitionOutbox
from armful.adapters.nats.partition_lock import PartitionLock
from armful.adapters.nats.retention import prune_partition
from armful.adapters.nats.store import APP_PREFIX, ClusterStore
from armful.adapters.nats.stream import gather_all
from armful.engine.core.buckets import Buckets
from armful.engine.ports import Change, DeviceKey, OperatorCommand, StoredSession


class PartitionStore(ClusterStore):
    """The store of the partition of `lock`. Await `open` before using it."""

    def __init__(self, cluster: Cluster, lock: PartitionLock, journal: LabelJournal) -> None:
        super().__init__(cluster, journal)
        self.lock, self._partitions = lock, [lock.partition]
        self.outbox = PartitionOutbox(cluster, journal, lock.partition)
        self._heads: dict[DeviceKey, LogHead] = {}
        """Each log's end when it was last loaded or written here: what the engine builds on."""
        self._registered_apps: set[tuple[str, str, str]] = set()

    async def open(self) -> None:
        """Complete the work that the previous holder left."""
        await self.outbox.recover()

    async def load(self, key: DeviceKey) -> StoredSession | None:
        log = DeviceLog(self.cluster, key)
        if (last := await log.get_last_record()) is None:
            return None
        session = await log.read_session(last)
        known_sequence = self._heads.get(key, LogHead()).sequence
        if last.sequence > max(known_sequence, self.outbox.recovered_sequence):
            # A replaced worker was suspended between verifying its lock and this append.
            self.outbox.add(last.decode_change(), last.sequence)
        self._heads[key] = last.head
        return session

    async def commit(self, changes: Sequence[Change], done: Sequence[OperatorCommand] = ()) -> None:
        """Raises `FencedError` if the lock is lost, or a device has changed since it was loaded."""
        await self._journal.flush_if_full()
        await self._register_apps(changes)
        await self.lock.verify()
        command_ids = {(command.app, command.device): command.id for command in done}
        by_key = {(change.summary.app, change.summary.device): change for change in changes}
        heads = await gather_all(
            DeviceLog(self.cluster, key).append(
                change, self._heads.get(key) or LogHead(), command_ids.get(key, 0)
            )
            for key, change in by_key.items()
        )
        for command in done:
            await delete_command(self.cluster, command)
        # Local state changes last, so that a retried call makes identical writes.
        for (key, change), head in zip(by_key.items(), heads, strict=True):
            self._heads[key] = head
            self.outbox.add(change, head.sequence)

    async def prune(self, before: float, max_bytes: int) -> None:
        await prune_partition(self.cluster, self.outbox, before, max_bytes)

    async def list_commands(self) -> list[OperatorCommand]:
        return await list_pending_commands(self.cluster, self.lock.partition)

    async def expire_predictions(self, now: float) -> None:
        await self.outbox.flush()
        await super().expire_predictions(now)

    async def list_metrics(self, app: str, start: float, end: float, resolution: int) -> Buckets:
        await self.outbox.flush()
        return await super().list_metrics(app, start, end, resolution)

    async def _register_apps(self, changes: Sequence[Change]) -> None:
        """Store new (app, kind, policy) triples, so that config validation reads no device."""
        apps = {(each.summary.app, each.summary.kind, each.summary.policy) for each in changes}
        for app in apps - self._registered_apps:
            subject = APP_PREFIX + encode_token(*app)
            if not await self.cluster.state.get_last_message(subject):
                await self.cluster.state.publish(subject, b"")
            self._registered_apps.add(app)
