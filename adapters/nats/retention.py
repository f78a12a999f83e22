"""Pruning a partition's history to the retention settings."""

from armful.adapters.nats.cluster import Cluster
from armful.adapters.nats.device_log import DeviceLog, Record, list_device_keys
from armful.adapters.nats.outbox import PartitionOutbox


async def prune_partition(
    cluster: Cluster, outbox: PartitionOutbox, before: float, max_bytes: int
) -> None:
    """Delete the history of the partition of `outbox` that is older than `before` or too large.

    `max_bytes` applies to the whole stream, so all partitions delete the same sequence range.
    """
    state = await cluster.state.get_state()
    max_excess_sequence = 0
    if state.bytes > max_bytes:
        max_excess_sequence = state.last_seq - state.messages * max_bytes // state.bytes

    for key in await list_device_keys(cluster, outbox.partition):
        log = DeviceLog(cluster, key)
        first = await log.get_next_record()
        if first is None or (first.at >= before and first.sequence > max_excess_sequence):
            continue
        if last := await log.get_last_record():
            after = max(first.sequence, max_excess_sequence)
            oldest_retained = await _find_oldest_retained_record(log, after, last, before)
            if oldest_retained.head.chain[0] > first.sequence:
                await outbox.flush_through(oldest_retained.head.chain[0])
                await log.truncate(oldest_retained)


async def _find_oldest_retained_record(
    log: DeviceLog, after: int, last: Record, before: float
) -> Record:
    """Bisect for the first record past sequence `after` and time `before`, or else `last`."""
    retained, low, high = last, after, last.sequence - 1
    probe = low  # when the size limit binds, the first probe finds the record
    while low < high and retained.at >= before:
        record = await log.get_next_record(probe)
        if record and record.at < before:
            low = record.sequence
        else:
            retained, high = record or retained, probe
        probe = (low + high) // 2
    return retained
