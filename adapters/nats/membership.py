"""Which workers are alive, and which partitions each should hold."""

import time
from collections.abc import Sequence

import structlog

from armful.adapters.common.health import Health
from armful.adapters.nats.cluster import Cluster
from armful.adapters.nats.commands import COMMAND_PREFIX
from armful.adapters.nats.heartbeats import (
    HEARTBEAT_PREFIX,
    Heartbeat,
    decode_heartbeat,
    delete_heartbeat,
    read_heartbeats,
    write_heartbeat,
)
from armful.adapters.nats.partition_lock import CLAIM_PREFIX, Claim, decode_claim, read_claims

log = structlog.get_logger()

MIGRATION_HOLDER_PREFIX = "migration-"
"""Prefix of a lock holder that has no heartbeat and is never replaced."""
HEARTBEAT_TIMEOUT_SECONDS = 3.5
"""A worker is replaced when its heartbeat is unchanged this long on a peer's monotonic clock."""
_MAX_ROUND_SECONDS = 1.0


class Membership:
    """One worker's view of the control stream, updated by reading only new messages."""

    def __init__(self, cluster: Cluster) -> None:
        self._control = cluster.control
        self.claims = [Claim() for _ in range(cluster.partition_count)]
        self.heartbeats: dict[str, Heartbeat] = {}
        """The workers that are considered alive, by name."""
        self.partitions_with_commands: set[int] = set()
        """The partitions for which a new operator command was read. The caller clears it."""
        self._cursor = 0
        self._heartbeat_ages: dict[str, float] = {}
        self._update_time = time.monotonic()

    async def update(self, heartbeat: Heartbeat) -> bool:
        """Write this worker's `heartbeat`, read the changes, and expire unchanged heartbeats.

        Returns False if the stream changed faster than it was read, so the view may be incomplete.
        """
        heartbeat.revision = await write_heartbeat(self._control, heartbeat)
        # Elapsed time is capped, so that a NATS outage does not expire live workers.
        now = time.monotonic()
        elapsed, self._update_time = min(now - self._update_time, _MAX_ROUND_SECONDS), now
        for worker in self._heartbeat_ages:
            self._heartbeat_ages[worker] += elapsed
        is_complete = await self._read_changes(heartbeat.revision)
        self._record_heartbeat(heartbeat)
        for worker, age in list(self._heartbeat_ages.items()):
            if age > HEARTBEAT_TIMEOUT_SECONDS and is_complete:
                if not self.heartbeats[worker].leaving:
                    log.warning("worker heartbeat timed out", worker=worker)
                await delete_heartbeat(self._control, worker, self.heartbeats[worker].revision)
                del self.heartbeats[worker], self._heartbeat_ages[worker]
        return is_complete

    async def _read_changes(self, own_revision: int) -> bool:
        if own_revision <= self._cursor:  # the stream was restored from an earlier copy
            self._cursor = 0
        if own_revision == self._cursor + 1:  # nobody else has written
            self._cursor = own_revision
            return True
        read_counts: dict[str, int] = {}
        while message := await self._control.get_next_message(">", self._cursor):
            self._cursor, subject = message.sequence, message.subject
            if subject.startswith(HEARTBEAT_PREFIX):
                self._record_heartbeat(decode_heartbeat(message))
            elif subject.startswith(CLAIM_PREFIX):
                self.claims[int(subject.removeprefix(CLAIM_PREFIX))] = decode_claim(message)
            elif subject.startswith(COMMAND_PREFIX):
                self.partitions_with_commands.add(int(subject.split(".")[1]))
            read_counts[subject] = read_counts.get(subject, 0) + 1
            if read_counts[subject] > 2:
                return False
        return True

    def _record_heartbeat(self, heartbeat: Heartbeat) -> None:
        self.heartbeats[heartbeat.worker] = heartbeat
        self._heartbeat_ages[heartbeat.worker] = 0.0


def assign_partitions(holders: Sequence[str], workers: Sequence[str]) -> list[str]:
    """Return each partition's next holder: an even split that moves the fewest partitions.

    The result does not depend on the order of `workers`, so all workers compute the same one.
    """
    workers_by_load = sorted(workers, key=lambda worker: (-holders.count(worker), worker))
    base_count, extra_count = divmod(len(holders), len(workers) or 1)
    quotas = {
        worker: base_count + (rank < extra_count) for rank, worker in enumerate(workers_by_load)
    }
    retained_holders = []
    for holder in holders:
        retained_holders.append(holder if quotas.get(holder) else "")
        if retained_holders[-1]:
            quotas[holder] -= 1
    new_holders = iter([worker for worker in sorted(quotas) for _ in range(quotas[worker])])
    return [holder or next(new_holders, "") for holder in retained_holders]


async def read_cluster_health(cluster: Cluster) -> tuple[Health | None, dict[str, list[int]]]:
    """Return the combined health (None if no worker runs), and each worker's partitions."""
    claims = await read_claims(cluster.control, cluster.partition_count)
    heartbeats, now = await read_heartbeats(cluster.control), time.time()
    live = [each for each in heartbeats if each.is_recent(now)]
    partitions: dict[str, list[int]] = {each.worker: [] for each in live}
    for partition, claim in enumerate(claims):
        partitions.get(claim.holder, []).append(partition)
    problems = [f"{each.worker}: {problem}" for each in live for problem in each.health.problems]
    if any(claim.holder.startswith(MIGRATION_HOLDER_PREFIX) for claim in claims):
        problems.append(
            "`armful migrate` holds the partitions; if it was interrupted, run it again"
        )
    elif not live:
        return None, partitions
    elif unserved_count := cluster.partition_count - sum(map(len, partitions.values())):
        problems.append(f"{unserved_count} of {cluster.partition_count} partitions have no worker")
    if len({each.config_digest for each in live}) > 1:
        problems.append("the workers' configs differ; give them all the same apps")
    refused_config = max((each.health.refused_config for each in live), default="")
    return Health(now, problems, refused_config), partitions
