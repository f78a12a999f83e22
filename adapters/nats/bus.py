"""The `Bus` port of one partition: a persistent MQTT session on the topics mapped to it.

A JetStream stream on those subjects would miss acknowledged messages whenever its leader fails.
The session misses none, and moves between workers by its client id.

The session depends on several Raft groups, and after a node failure it can stall for much longer
than their elections take. So during a failover, the bus publishes over core NATS, which needs no
leader, and also subscribes there. The engine discards the duplicates.
"""

import asyncio
import random
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import structlog
from nats import errors
from nats.aio.msg import Msg
from tenacity import AsyncRetrying, retry_if_exception_type, wait_fixed

from armful.adapters.common.broker import Broker
from armful.adapters.common.mqtt import Failure
from armful.adapters.mqtt.channel import Channel
from armful.adapters.nats.cluster import Cluster
from armful.adapters.nats.connection import TransientRequestError
from armful.adapters.nats.partition_lock import PartitionLock
from armful.adapters.nats.routing import (
    INBOUND_MESSAGE_TYPES,
    INBOUND_ROOT,
    convert_to_subject,
    convert_to_topic,
)
from armful.adapters.nats.tasks import run_until_first_completed
from armful.engine.ports import Listener, Message, StoreUnavailableError
from armful.engine.protocol.topics import build_topic

log = structlog.get_logger()

_RETRY_SECONDS = 0.2
_WATCH_SECONDS = 2.0
_PROBE_AFTER_SECONDS = 5.0
_IDLE_TIMEOUT_SECONDS = 11.0
_CORE_ERRORS = (TransientRequestError, errors.Error, OSError)


class PartitionBus:
    """The bus of the partition of `lock`. `brokers` are the MQTT listeners of the nodes."""

    def __init__(self, cluster: Cluster, lock: PartitionLock, brokers: Sequence[Broker]) -> None:
        self._connection, self._lock = cluster.connection, lock
        self._brokers = random.sample(brokers, len(brokers))
        self._router = _InboundRouter(cluster, lock.partition)
        self._channel = Channel(
            self._brokers[0],
            f"armful-{lock.partition}",
            [f"{self._router.prefix}+/+/+"],
            self._router,
            on_state_change=self._record_state,
        )
        self._last_failure: Failure | None = None
        self._is_connected = False
        self._handshake_lock, self._handshake = cluster.connection.mqtt_handshake_lock, ExitStack()
        self._unretained: dict[str, Message] = {}
        """By topic, the last decision sent over core NATS, which cannot retain it."""

    async def run(self, listener: Listener) -> None:
        """Deliver messages to `listener`. Raises `FencedError` if the lock is lost."""
        self._router.listener = listener
        await run_until_first_completed(
            self._run_session(), self._watch_session(), self._receive_during_failovers()
        )

    async def publish(self, messages: Sequence[Message]) -> None:
        if not (messages or (self._unretained and not self._connection.in_failover)):
            return
        await self._verify_lock()  # a repeated decision has no commit, and so no other fence
        if self._connection.in_failover:
            # A stalled session would deliver a second copy late, after newer decisions.
            self._unretained |= {message.topic: message for message in messages if message.retain}
            with suppress(*_CORE_ERRORS):
                client = await self._connection.get_client()
                for message in messages:
                    await client.publish(convert_to_subject(message.topic), message.payload)
        else:
            unretained, self._unretained = self._unretained, {}
            await self._channel.publish([*unretained.values(), *messages])

    async def acknowledge(self, messages: Sequence[Message]) -> None:
        await self._channel.acknowledge([each for each in messages if each.receipt is not None])

    async def drain(self) -> None:
        """Wait until NATS has acknowledged every publish, or the connection ends."""
        await self._channel.drain()

    def get_problems(self) -> list[str]:
        """Describe the current failures. Other threads can call this."""
        return self._channel.get_problems()

    async def _run_session(self) -> None:
        while True:
            for broker in self._brokers:
                with self._handshake:
                    await self._handshake_lock.acquire()
                    self._handshake.callback(self._handshake_lock.release)
                    await self._verify_lock()  # connecting takes the session from any successor
                    self._channel.connection.set_broker(broker)
                    await self._channel.run_once()
                await asyncio.sleep(_RETRY_SECONDS)

    async def _verify_lock(self) -> None:
        if not self._lock.is_valid:
            await AsyncRetrying(
                retry=retry_if_exception_type(StoreUnavailableError),
                wait=wait_fixed(_RETRY_SECONDS),
            )(self._lock.verify)

    def _record_state(self, failure: Failure | None) -> None:
        self._handshake.close()
        partition, previous = self._lock.partition, self._last_failure
        if failure is None:
            log.info("partition served", partition=partition)
        elif self._is_connected or previous is None or previous.cause != failure.cause:
            log.warning("partition disconnected", partition=partition, reason=failure.message)
        if failure and (self._is_connected or self._connection.in_failover):
            self._connection.report_disruption()
        self._is_connected, self._last_failure = failure is None, failure

    async def _watch_session(self) -> None:
        """Probe an idle session, and reconnect if it does not deliver even the probe."""
        router, channel = self._router, self._channel
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            discarded, router.discarded = router.discarded, []
            await self.acknowledge(discarded)
            if router.saturated or not self._is_connected:
                router.receive_time = time.monotonic()
            idle_seconds = time.monotonic() - router.receive_time
            if idle_seconds > _IDLE_TIMEOUT_SECONDS:
                channel.connection.abort(f"The session delivered nothing for {idle_seconds:.0f} s")
            elif idle_seconds > _PROBE_AFTER_SECONDS:
                channel.connection.publish(f"{router.prefix}_/_/probe", b"")

    async def _receive_during_failovers(self) -> None:
        connection, subject = self._connection, convert_to_subject(f"{self._router.prefix}*/*/*")

        async def receive(message: Msg) -> None:
            if not self._router.saturated:
                self._router.forward(Message(convert_to_topic(message.subject), message.data))

        while True:
            if not connection.in_failover:
                await connection.failover_started.wait()
            with suppress(*_CORE_ERRORS):
                client = await connection.get_client()
                subscription = await client.subscribe(subject, cb=receive)
                try:
                    while connection.in_failover and client.is_connected:
                        await asyncio.sleep(_RETRY_SECONDS)
                finally:
                    with suppress(*_CORE_ERRORS):
                        await subscription.unsubscribe()
            await asyncio.sleep(_RETRY_SECONDS)


class _InboundRouter:
    """The session's `Listener`. It restores device topics and drops unanswerable messages."""

    listener: Listener

    def __init__(self, cluster: Cluster, partition: int) -> None:
        self._cluster, self._partition = cluster, partition
        self.prefix = f"{INBOUND_ROOT}/{partition}/"
        self.receive_time = time.monotonic()
        self.discarded: list[Message] = []
        """Messages that the engine did not get, and that still need an acknowledgement."""
        self._drop_count = 0

    def receive(self, message: Message) -> None:
        self.receive_time = time.monotonic()
        self.forward(message)

    def forward(self, message: Message) -> None:
        app, device, message_type = [*message.topic.split("/", 4), "", "", ""][2:5]
        if message_type in INBOUND_MESSAGE_TYPES and self._validate_key(app, device):
            message.topic = build_topic(app, device, message_type)
            self.listener.receive(message)
        else:
            self.discarded.append(message)

    def connected(self) -> None:
        self.receive_time = time.monotonic()
        self.listener.connected()

    @property
    def saturated(self) -> bool:
        return self.listener.saturated

    def _validate_key(self, app: str, device: str) -> bool:
        # A reply to an invalid name would reach other devices, or close the connection.
        reason = self._cluster.get_name_error(app) or self._cluster.get_name_error(device)
        if app and device and self._cluster.get_partition((app, device)) != self._partition:
            reason = reason or "it was routed to the wrong partition; give all nodes one mapping"
        if reason:
            self._drop_count += 1
            if self._drop_count.bit_count() == 1:  # exponentially less often
                log.error("message dropped", app=app[:256], device=device[:256], reason=reason)
        return not reason
