"""Copying a single machine's state into a cluster."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Collection

from armful.adapters.nats.cluster import Cluster
from armful.adapters.nats.commands import delete_command, list_pending_commands
from armful.adapters.nats.device_log import DeviceLog, list_device_keys
from armful.adapters.nats.label_index import ImportEntry
from armful.adapters.nats.label_journal import LabelJournal
from armful.adapters.nats.membership import MIGRATION_HOLDER_PREFIX
from armful.adapters.nats.metric_log import MetricLog
from armful.adapters.nats.partition_lock import LOCK_VALIDITY_SECONDS, PartitionLock, read_claims
from armful.adapters.nats.partition_store import PartitionStore
from armful.adapters.nats.store import ClusterStore
from armful.adapters.nats.stream import gather_all
from armful.adapters.sqlite.store import SqliteStore
from armful.engine.core.buckets import Buckets, add_metrics
from armful.engine.ports import BACKUP_DOCUMENT, Change, DeviceKey, Entry, Store, iter_summaries
from armful.engine.protocol.errors import ArmfulError

_CONCURRENT_DEVICE_COUNT = 32
_COPYING, _COPIED = b"copying", b"copied"


class _DevicesExistError(ArmfulError):
    pass


async def migrate_state(source: SqliteStore, cluster: Cluster) -> int:
    """Copy all of `source` into `cluster`, and return the device count. It can be rerun.

    It holds every partition lock meanwhile, and keeps them if it fails, so that no worker serves a
    partly copied device.
    """
    holder, marker = MIGRATION_HOLDER_PREFIX + source.client_id, f"migration.{source.client_id}"
    keys = [(summary.app, summary.device) async for summary in iter_summaries(source)]
    _validate_names(cluster, keys)
    claims = await read_claims(cluster.control, cluster.partition_count)
    if any(c.holder.startswith(MIGRATION_HOLDER_PREFIX) and c.holder != holder for c in claims):
        raise ArmfulError("Another state's migration into this cluster is unfinished. Finish it.")
    locks = [PartitionLock(cluster.control, i, holder, c.revision) for i, c in enumerate(claims)]
    held_locks = [lock for lock, claim in zip(locks, claims, strict=True) if claim.holder == holder]
    stage = message.data if (message := await cluster.state.get_last_message(marker)) else None

    if stage is None:
        try:
            await _reject_existing_devices(cluster, keys)
            held_locks = locks
            await gather_all(lock.force_acquire() for lock in locks)
            if any(claim.holder for claim in claims):
                await asyncio.sleep(LOCK_VALIDITY_SECONDS)
            await _reject_existing_devices(cluster, keys)  # a worker may have just stored one
        except _DevicesExistError:
            await gather_all(lock.release() for lock in held_locks)
            raise
        await cluster.state.publish(marker, _COPYING)
    elif stage == _COPYING:
        await _delete_partial_copy(cluster, keys)
    if stage != _COPIED:
        await _copy_devices(source, cluster, keys, locks)
        await _copy_shared_data(source, cluster)
        await cluster.state.publish(marker, _COPIED)
    await gather_all(lock.release() for lock in held_locks)
    await cluster.state.purge(marker)
    return len(keys)


def _validate_names(cluster: Cluster, keys: Collection[DeviceKey]) -> None:
    errors = [(key, error) for key in keys if (error := max(map(cluster.get_name_error, key)))]
    if errors:
        (app, device), error = errors[0]
        raise ArmfulError(
            f"The cluster cannot serve {len(errors):,} of the devices, such as {device!r} of "
            f"{app!r}: {error}. Nothing was moved. See the limits on ids in docs/cluster.md."
        )


async def _list_existing_keys(cluster: Cluster, keys: Collection[DeviceKey]) -> list[DeviceKey]:
    partitions = range(cluster.partition_count)
    stored_keys = [key for each in partitions for key in await list_device_keys(cluster, each)]
    return sorted(set(keys).intersection(stored_keys))


async def _reject_existing_devices(cluster: Cluster, keys: Collection[DeviceKey]) -> None:
    if existing_keys := await _list_existing_keys(cluster, keys):
        app, device = existing_keys[0]
        raise _DevicesExistError(
            f"The cluster already has {len(existing_keys):,} of these devices, such as {device!r} "
            f"of {app!r}. Nothing was moved. Migrate once, before devices connect to the cluster."
        )


async def _delete_partial_copy(cluster: Cluster, keys: Collection[DeviceKey]) -> None:
    key_set = set(keys)
    for command in await list_pending_commands(cluster, None):
        if (command.app, command.device) in key_set:
            await delete_command(cluster, command)
    for key in await _list_existing_keys(cluster, keys):
        await DeviceLog(cluster, key).delete()


async def _copy_devices(
    source: Store, cluster: Cluster, keys: list[DeviceKey], locks: list[PartitionLock]
) -> None:
    journal = LabelJournal(cluster)
    stores = [PartitionStore(cluster, lock, journal) for lock in locks]
    await gather_all(store.open() for store in stores)
    remaining_keys = iter(keys)

    async def copy_remaining_devices() -> None:
        for key in remaining_keys:
            async for change in _iter_changes(source, key):
                await stores[cluster.get_partition(key)].commit([change])

    await gather_all(copy_remaining_devices() for _ in range(_CONCURRENT_DEVICE_COUNT))
    await gather_all(store.outbox.flush() for store in stores)
    for command in await source.list_commands():
        await stores[0].submit_command(command)


async def _iter_changes(source: Store, key: DeviceKey) -> AsyncIterator[Change]:
    """Split the history at each checkpoint, which is the snapshot of the segment before it."""
    summary, session = await source.get_summary(key), await source.load(key)
    assert summary and session
    segment: list[Entry] = []
    tail: deque[Entry] = deque()
    async for entry in source.iter_history(key):
        tail.append(entry)
        if len(tail) > len(session.tail):
            if tail[0].kind == "checkpoint" and segment:
                yield Change(summary, segment, tail[0].payload)
                segment = []
            segment.append(tail.popleft())
    yield Change(summary, segment, session.snapshot)
    if tail:
        yield Change(summary, list(tail), None)


async def _copy_shared_data(source: SqliteStore, cluster: Cluster) -> None:
    """Copy predictions, labels, metrics and documents. Each step is idempotent."""
    journal = LabelJournal(cluster)
    for rows in source.labels.iter_rows():
        await journal.append(ImportEntry(rows))
    buckets_by_app: dict[str, Buckets] = {}
    for app, buckets in source.metrics.iter_buckets():
        for start, metrics in buckets.items():
            add_metrics(buckets_by_app.setdefault(app, {}).setdefault(start, {}), metrics)
    await MetricLog(cluster.metrics).import_buckets(source.client_id, buckets_by_app)
    store = ClusterStore(cluster, journal)
    for document in await source.list_documents(""):
        if document.name != BACKUP_DOCUMENT:
            await store.put_document(document.name, document.body, 0)
