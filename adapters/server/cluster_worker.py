"""A cluster worker: it acquires an even share of the partitions, and runs an engine for each."""

import asyncio
import gc
import re
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from zlib import crc32

import msgspec
import structlog
from msgspec import Struct
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_fixed

from armful.adapters.common.broker import Broker
from armful.adapters.nats.address import Address
from armful.adapters.nats.bus import PartitionBus
from armful.adapters.nats.cluster import Cluster, open_cluster
from armful.adapters.nats.fleet_exchange import FleetBroadcast
from armful.adapters.nats.heartbeats import Heartbeat, delete_heartbeat
from armful.adapters.nats.label_journal import LabelJournal
from armful.adapters.nats.membership import MIGRATION_HOLDER_PREFIX, Membership, assign_partitions
from armful.adapters.nats.partition_lock import PartitionLock
from armful.adapters.nats.served_store import ServedStore
from armful.adapters.nats.store import ClusterStore
from armful.adapters.nats.stream import FencedError, gather_all
from armful.adapters.nats.tasks import run_until_first_completed
from armful.adapters.server.http_listeners import HttpOptions
from armful.adapters.server.supervisor import Supervisor
from armful.engine.ports import StoreUnavailableError
from armful.engine.protocol.errors import ArmfulError

log = structlog.get_logger()

_HEARTBEAT_INTERVAL_SECONDS = 0.5
_SHUTDOWN_TIMEOUT_SECONDS = 10.0


class _HeldPartition(Struct):
    store: ServedStore
    release_requested: asyncio.Event
    task: asyncio.Task[None]


class Worker:
    """Serves partitions of `cluster` through `brokers`, the nodes' MQTT listeners."""

    def __init__(
        self, name: str, supervisor: Supervisor, cluster: Cluster, brokers: Sequence[Broker]
    ) -> None:
        self.name = name
        self._supervisor, self._cluster, self._brokers = supervisor, cluster, brokers
        self._membership = Membership(cluster)
        self._journal = LabelJournal(cluster)
        self._journal.share_index()
        self._broadcast = FleetBroadcast(cluster.connection)
        self._held: dict[int, _HeldPartition] = {}
        self._digested_apps: object = None
        self._config_digest = 0

    async def run(self) -> None:
        """Serve until the supervisor is stopping, then release every partition."""
        log.info("joining", worker=self.name, partitions=self._cluster.partition_count)
        try:
            await run_until_first_completed(
                self._release_partitions_on_stop(),
                self._run_membership_loop(),
                self._cluster.connection.monitor_nodes(),
                self._journal.run(partial(self._supervisor.health.set_problem, "labels")),
            )
            await asyncio.wait_for(
                delete_heartbeat(self._cluster.control, self.name), _SHUTDOWN_TIMEOUT_SECONDS
            )
        except (TimeoutError, StoreUnavailableError):
            raise ArmfulError(
                "NATS is unreachable, so the partitions were not released. No acknowledged event "
                "is lost, and other workers will acquire them."
            ) from None
        finally:
            tasks = [held.task for held in self._held.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _release_partitions_on_stop(self) -> None:
        await self._supervisor.stopping.wait()
        for held in self._held.values():
            held.release_requested.set()
        async with asyncio.timeout(_SHUTDOWN_TIMEOUT_SECONDS):
            if tasks := [held.task for held in self._held.values()]:
                done, _ = await asyncio.wait(tasks)
                await gather_all(task for task in done if not task.cancelled())

    async def _run_membership_loop(self) -> None:
        while True:
            problem = ""
            try:
                await self._update_membership()
                await self._rebalance()
            except StoreUnavailableError as error:
                problem = str(error)
            self._supervisor.health.set_problem("cluster", problem)
            await asyncio.sleep(_HEARTBEAT_INTERVAL_SECONDS)

    async def _update_membership(self) -> None:
        membership, start_time = self._membership, time.monotonic()
        is_complete = await membership.update(self._create_heartbeat())
        for partition, held in self._held.items():
            lock = held.store.lock
            if is_complete and membership.claims[partition].revision == lock.revision:
                lock.extend_validity(start_time)
            if partition in membership.partitions_with_commands:
                held.store.notify_command()
        membership.partitions_with_commands.clear()
        self._supervisor.quota.set_remote_device_count(
            sum(
                each.device_count
                for each in membership.heartbeats.values()
                if each.worker != self.name
            )
        )

    def _create_heartbeat(self) -> Heartbeat:
        supervisor = self._supervisor
        if (apps := supervisor.config.apps) is not self._digested_apps:
            self._digested_apps = apps
            self._config_digest = crc32(msgspec.msgpack.encode(apps, order="deterministic"))
        return Heartbeat(
            self.name,
            supervisor.health.get_health(),
            supervisor.device_count,
            self._config_digest,
            leaving=supervisor.stopping.is_set(),
        )

    async def _rebalance(self) -> None:
        claims, heartbeats = self._membership.claims, self._membership.heartbeats
        workers = [name for name, heartbeat in heartbeats.items() if not heartbeat.leaving]
        assignees = assign_partitions([claim.holder for claim in claims], workers)
        new_locks = []
        for partition, (claim, assignee) in enumerate(zip(claims, assignees, strict=True)):
            is_own_claim, held = claim.holder == self.name, self._held.get(partition)
            if held is None:
                is_migrating = claim.holder.startswith(MIGRATION_HOLDER_PREFIX)
                is_free = claim.holder not in heartbeats and not is_migrating
                if is_own_claim or (is_free and assignee == self.name):
                    control = self._cluster.control
                    new_locks.append(PartitionLock(control, partition, self.name, claim.revision))
            elif held.task.done():
                del self._held[partition]
                if not held.task.cancelled():
                    held.task.result()
            elif not is_own_claim and claim.revision > held.store.lock.revision:
                held.task.cancel()
                log.warning("partition lost", partition=partition, to=claim.holder)
            elif assignee != self.name:
                held.release_requested.set()
        if new_locks and not self._supervisor.stopping.is_set():
            await gather_all(map(self._acquire_partition, new_locks))

    async def _acquire_partition(self, lock: PartitionLock) -> None:
        with suppress(FencedError):  # another worker acquired it first
            await lock.renew()
            if self._supervisor.stopping.is_set():
                return  # it is free again once this worker's heartbeat expires
            store, release_requested = (
                ServedStore(self._cluster, lock, self._journal),
                asyncio.Event(),
            )
            task = asyncio.create_task(self._serve_partition(store, release_requested))
            self._held[lock.partition] = _HeldPartition(store, release_requested, task)

    async def _serve_partition(self, store: ServedStore, release_requested: asyncio.Event) -> None:
        lock = store.lock
        bus = PartitionBus(self._cluster, lock, self._brokers)
        exchange = self._broadcast.create_exchange(lock)
        try:
            await store.open()
            await run_until_first_completed(
                self._supervisor.serve(bus, store, release_requested, exchange),
                store.run_maintenance(),
            )
            await store.outbox.flush()
            await lock.release()
        except (FencedError, StoreUnavailableError) as error:
            log.warning("partition lost", partition=lock.partition, reason=str(error))
        else:
            log.info("partition released", partition=lock.partition)


async def serve_cluster(
    config_path: Path, cluster_urls: str, broker_urls: str | None, http: HttpOptions
) -> None:
    """Run one worker of the cluster at `cluster_urls` until SIGTERM or SIGINT."""
    address = Address(cluster_urls)
    # The lambda is first called once `cluster` is open. A config error must not wait for that.
    supervisor = Supervisor(config_path, get_name_error=lambda name: cluster.get_name_error(name))
    brokers = address.build_mqtt_brokers(supervisor.config.broker, broker_urls)
    host = re.sub(r"[^\w-]", "-", socket.gethostname(), flags=re.ASCII)[:64]
    name = f"{secrets.token_hex(3)}@{host}"
    async with AsyncExitStack() as stack:
        cluster = await _wait_for_cluster(stack, address)
        worker = Worker(name, supervisor, cluster, brokers)
        store = ClusterStore(cluster)
        await stack.enter_async_context(
            supervisor.start_services(store, http=http, stored_apps=store.stored_apps)
        )
        gc.freeze()
        await worker.run()


async def _wait_for_cluster(stack: AsyncExitStack, address: Address) -> Cluster:
    """Open the cluster, retrying without limit, since a worker may start before NATS does."""
    logged_reasons: set[str] = set()

    def log_failure(state: RetryCallState) -> None:
        if state.outcome and (reason := str(state.outcome.exception())) not in logged_reasons:
            logged_reasons.add(reason)
            log.warning("cluster unavailable; retrying", reason=reason)

    async def enter_cluster() -> Cluster:
        return await stack.enter_async_context(open_cluster(address, create=True))

    return await AsyncRetrying(
        retry=retry_if_exception_type(StoreUnavailableError),
        wait=wait_fixed(1),
        before_sleep=log_failure,
    )(enter_cluster)
