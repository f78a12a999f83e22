"""The `Store` port over a whole cluster, for operator commands and the HTTP API."""

from bisect import bisect_right
from collections.abc import AsyncIterator, Sequence

from armful.adapters.nats.cluster import Cluster
from armful.adapters.nats.commands import enqueue_command, list_pending_commands
from armful.adapters.nats.device_log import DeviceLog, list_device_keys
from armful.adapters.nats.documents import DocumentStore
from armful.adapters.nats.encoding import decode_token
from armful.adapters.nats.label_journal import LabelJournal
from armful.adapters.nats.metric_log import MetricLog
from armful.adapters.nats.stream import gather_all
from armful.engine.core.buckets import Buckets
from armful.engine.ports import (
    Change,
    DeviceKey,
    Entry,
    Label,
    LabelOutcome,
    MatchedLabel,
    OperatorCommand,
    StoredSession,
    Summary,
)
from armful.engine.protocol.errors import ArmfulError

APP_PREFIX = "app."


class ClusterStore(DocumentStore):
    """Reads every partition and writes to queues. Only a `PartitionStore` changes devices."""

    def __init__(self, cluster: Cluster, journal: LabelJournal | None = None) -> None:
        super().__init__(cluster.documents)
        self.cluster, self._journal = cluster, journal or LabelJournal(cluster)
        self._metric_log = MetricLog(cluster.metrics)
        self._partitions: Sequence[int] = range(cluster.partition_count)
        self._listed_partition = -1
        self._listed_keys: list[DeviceKey] = []

    async def load(self, key: DeviceKey) -> StoredSession | None:
        log = DeviceLog(self.cluster, key)
        last = await log.get_last_record()
        return await log.read_session(last) if last else None

    async def commit(self, changes: Sequence[Change], done: Sequence[OperatorCommand] = ()) -> None:
        raise ArmfulError("Only the holder of a partition's lock can commit.")

    async def prune(self, before: float, max_bytes: int) -> None:
        raise ArmfulError("Only the holder of a partition's lock can prune.")

    async def count_devices(self) -> int:
        return sum([len(await list_device_keys(self.cluster, each)) for each in self._partitions])

    async def get_summary(self, key: DeviceKey) -> Summary | None:
        last = await DeviceLog(self.cluster, key).get_last_record()
        return last.summary if last else None

    async def list_summaries(
        self, after: DeviceKey | None, limit: int, app: str | None = None
    ) -> list[Summary]:
        """Return a page in order of partition, then app, then device."""
        keys: list[DeviceKey] = []
        start_partition = self.cluster.get_partition(after) if after else -1
        for partition in self._partitions:
            if partition < start_partition or len(keys) == limit:
                continue
            # One listing serves all the pages of a partition.
            if partition != start_partition or partition != self._listed_partition:
                self._listed_keys = await list_device_keys(self.cluster, partition)
                self._listed_partition = partition
            listed = self._listed_keys
            start = bisect_right(listed, after) if after and partition == start_partition else 0
            if app is not None:
                start = max(start, bisect_right(listed, (app,)))
            page = listed[start : start + limit - len(keys)]
            keys += [key for key in page if app in (None, key[0])]
        return list(filter(None, await gather_all(map(self.get_summary, keys))))

    async def iter_history(
        self, key: DeviceKey, tail_bytes: int | None = None
    ) -> AsyncIterator[Entry]:
        log = DeviceLog(self.cluster, key)
        if last := await log.get_last_record():
            async for change in log.iter_changes(last):
                for entry in change.entries:
                    yield entry

    async def submit_command(self, command: OperatorCommand, /) -> int:
        return await enqueue_command(self.cluster, command)

    async def list_commands(self) -> list[OperatorCommand]:
        return await list_pending_commands(self.cluster, None)

    async def submit_labels(
        self, app: str, labels: Sequence[Label], now: float, expires_at: float
    ) -> list[LabelOutcome]:
        return await self._journal.submit_labels(app, labels, now, expires_at)

    async def list_matched_labels(self, limit: int) -> list[MatchedLabel]:
        await self._journal.synchronize()
        return await self._journal.list_matched(limit, self._partitions)

    async def expire_predictions(self, now: float) -> None:
        await self._journal.expire(now)
        await self._metric_log.compact(now, self.cluster.partition_count)

    async def list_metrics(self, app: str, start: float, end: float, resolution: int) -> Buckets:
        return await self._metric_log.list_metrics(app, start, end, resolution)

    async def stored_apps(self) -> list[tuple[str, str, str]]:
        """Return each (app, kind, policy) for which a device has been stored."""
        subjects = await self.cluster.state.list_subjects(f"{APP_PREFIX}*")
        names = (decode_token(subject.removeprefix(APP_PREFIX), 3) for subject in subjects)
        return [(app, kind, policy) for app, kind, policy in names]
