"""Copying a cluster into a single machine's state directory."""

import tempfile
import time
from pathlib import Path

import msgspec

from armful.adapters.nats.cluster import Cluster
from armful.adapters.nats.commands import list_pending_commands
from armful.adapters.nats.device_log import DeviceLog, list_device_keys
from armful.adapters.nats.documents import DocumentStore
from armful.adapters.nats.label_journal import LabelJournal
from armful.adapters.nats.membership import MIGRATION_HOLDER_PREFIX
from armful.adapters.nats.metric_log import MetricLog
from armful.adapters.nats.partition_lock import read_claims
from armful.adapters.sqlite.label_table import Row
from armful.adapters.sqlite.store import DATABASE, SqliteStore
from armful.engine.ports import BACKUP_DOCUMENT, Change, DeviceKey
from armful.engine.protocol.errors import ArmfulError

_CHANGES_PER_COMMIT = 500


async def back_up_cluster(cluster: Cluster, directory: Path) -> None:
    """Write a state directory in which each device is as of one of its commits."""
    if (directory / DATABASE).exists():
        raise ArmfulError(f"{directory} already holds a state. Choose a new directory.")
    claims = await read_claims(cluster.control, cluster.partition_count)
    if any(claim.holder.startswith(MIGRATION_HOLDER_PREFIX) for claim in claims):
        raise ArmfulError("A migration into this cluster is unfinished. Finish it first.")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        with SqliteStore(Path(temporary_directory), serve=True) as target:
            watermarks = await _copy_shared_data(cluster, target)
            await _copy_devices(cluster, target, watermarks)
            await target.put_document(BACKUP_DOCUMENT, msgspec.json.encode(time.time()))
        (Path(temporary_directory) / DATABASE).rename(directory / DATABASE)


async def _copy_shared_data(cluster: Cluster, target: SqliteStore) -> dict[int, int]:
    """Copy metrics, labels and documents. Return by partition the last record that they include."""

    def insert_rows(rows: list[Row]) -> None:
        with target.open_transaction():
            target.labels.insert_rows(rows)

    buckets, watermarks = await MetricLog(cluster.metrics).read_all_buckets()
    with target.open_transaction():
        for app, start, metrics in buckets:
            target.metrics.add_buckets(app, {start: metrics})
    journal = LabelJournal(cluster)
    await journal.synchronize()
    await journal.index.export_rows(insert_rows)
    for document in await DocumentStore(cluster.documents).list_documents(""):
        await target.put_document(document.name, document.body)
    return watermarks


async def _copy_devices(cluster: Cluster, target: SqliteStore, watermarks: dict[int, int]) -> None:
    commands = await list_pending_commands(cluster, None)
    last_command_ids: dict[DeviceKey, int] = {}
    changes: list[Change] = []
    for partition in range(cluster.partition_count):
        for key in await list_device_keys(cluster, partition):
            log = DeviceLog(cluster, key)
            if last := await log.get_last_record():
                last_command_ids[key] = last.last_command_id
                async for change in log.iter_changes(last, watermarks.get(partition, 0)):
                    changes.append(change)
                    if len(changes) == _CHANGES_PER_COMMIT:
                        await target.commit(changes)
                        changes = []
    await target.commit(changes)
    for command in commands:
        if command.id > last_command_ids.get((command.app, command.device), 0):
            await target.submit_command(command)
