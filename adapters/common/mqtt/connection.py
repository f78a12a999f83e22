"""An MQTT session that reconnects with backoff and reports the cause of each failure."""

import asyncio
import secrets
import time
from collections.abc import Collection, Mapping
from typing import Any

from armful.adapters.common.broker import Broker, compute_backoff
from armful.adapters.common.mqtt.failover import FailoverWindow
from armful.adapters.common.mqtt.failures import CloseDiagnoser, Failure, create_failure
from armful.adapters.common.mqtt.link import Handler, Link, LinkSettings, Receipt
from armful.adapters.common.mqtt.packets import PUBLISH_OVERHEAD_BYTES
from armful.adapters.common.mqtt.publisher import OutgoingMessage
from armful.engine.protocol.messages import MAX_MESSAGE_BYTES

_STABLE_SECONDS = 12.0
"""A connection that lasts this long resets the backoff. It exceeds any competitor's backoff."""
_MAX_V5_RETRIES = 10
_HANDSHAKE_TIMEOUT_SECONDS = 5.0
_MAX_TOPIC_BYTES = 0xFFFF


class MqttConnection:
    """A connection to `broker` on the running event loop. It uses MQTT 5 or else 3.1.1.

    Args:
        broker: The address and credentials. Invalid settings raise ArmfulError here.
        client_id: The MQTT client id, or None for a random one on each attempt. NATS locks an id
            while an abandoned attempt is still waiting.
        subscriptions: The QoS of each topic filter.
        handler: Receives messages and state changes.
        persistent: Keep the session at the broker, and send PUBACK only in `acknowledge`.
        max_backoff: The longest delay between connection attempts, in seconds.
        keepalive: The MQTT keep-alive interval, in seconds.
        optional_filters: Filters in `subscriptions` that the broker is allowed to reject.
        max_payload_bytes: A longer payload is not buffered; it arrives cut to this size plus 1.
    """

    def __init__(
        self,
        broker: Broker,
        client_id: str | None,
        subscriptions: Mapping[str, int],
        handler: Handler,
        *,
        persistent: bool = False,
        max_backoff: float = 3.0,
        keepalive: int = 30,
        optional_filters: Collection[str] = (),
        max_payload_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        self._handler, self._max_backoff = handler, max_backoff
        self._options: dict[str, Any] = {
            "client_id": client_id or "",
            "subscriptions": subscriptions,
            "optional_filters": optional_filters,
            "persistent": persistent,
            "keepalive": keepalive,
            "max_payload_bytes": max_payload_bytes,
        }
        self.set_broker(broker)
        self._diagnoser = CloseDiagnoser(client_id)
        self._link: Link | None = None
        self._arrival_count = self._failure_count = self._v5_retry_count = 0
        self._is_v5_refused = False
        self._failover = FailoverWindow()
        self._failure: Failure | None = None
        self._is_failure_recurrent = self._was_subscribed = False

    def set_broker(self, broker: Broker) -> None:
        """Use `broker` from the next connection attempt on."""
        broker.get_address()
        self.broker = broker
        self._settings = LinkSettings(
            broker=broker,
            profile=broker.get_profile(),
            tls_context=broker.create_tls_context(),
            password=broker.read_password(),
            **self._options,
        )

    @property
    def connected(self) -> bool:
        """Whether the subscriptions are active."""
        return (link := self._link) is not None and link.is_open

    @property
    def failure(self) -> Failure | None:
        """The last failure, until a later connection shows that its cause is gone."""
        if (link := self._link) is None or not link.is_open:
            return self._failure
        return self._failure if self._is_failure_recurrent and not _is_stable(link) else None

    @property
    def pending_count(self) -> int:
        """The number of messages that are queued or await a PUBACK."""
        if (link := self._link) is None:
            return 0
        return len(link.publisher.queue) + len(link.publisher.in_flight)

    @property
    def unsent_count(self) -> int:
        """The number of messages that are queued."""
        return len(link.publisher.queue) if (link := self._link) else 0

    async def run(self) -> None:
        """Stay connected until cancelled."""
        while True:
            started = time.monotonic()
            await self.run_once()
            delay = compute_backoff(self._failure_count - 1, maximum=self._max_backoff)
            delay = self._failover.limit_backoff(delay)
            if not self._was_subscribed:  # a slow attempt has already spent part of the delay
                delay -= time.monotonic() - started
            await asyncio.sleep(max(delay, self._settings.profile.min_connect_interval))

    async def run_once(self) -> Failure:
        """Connect once, and return the failure that ends the connection."""
        link, failure = await self._run_supported_version()
        was_subscribed, was_stable = link.subscribed_at is not None, _is_stable(link)
        self._failure_count = 1 if was_stable else self._failure_count + 1
        if was_subscribed and self._is_v5_refused and not self._settings.persistent:
            self._failover.start(link.handshake_seconds)
        if was_stable or not link.is_accepted:
            self._diagnoser.reset()
        if was_subscribed and link.is_closed_by_peer:
            failure = self._diagnoser.diagnose(failure, link.publisher.in_flight.values())
        self._failure, self._was_subscribed = failure, was_subscribed
        self._is_failure_recurrent = was_subscribed and failure.cause != "network"
        self._handler.on_disconnected(failure)
        return failure

    def get_max_payload_bytes(self, topic: str) -> int:
        """Return the size of the largest payload on `topic` within the broker's known limit."""
        limits = self._link.publisher if self._link else self._settings.profile
        return limits.max_packet_bytes - PUBLISH_OVERHEAD_BYTES - len(topic.encode())

    def publish(self, topic: str, payload: bytes, retain: bool = False) -> bool:
        """Queue a message at QoS 1. It is discarded if the connection ends first.

        Returns False, and queues nothing, while disconnected or if the message is too large.
        """
        if (link := self._link) is None or not link.is_open:
            return False
        if len(payload) > self.get_max_payload_bytes(topic):
            return False
        if len(topic) > _MAX_TOPIC_BYTES // 4 and len(topic.encode()) > _MAX_TOPIC_BYTES:
            return False
        # A new size still uses QoS 1, so that a size limit can be diagnosed.
        is_qos_0 = self._failover.is_active and len(payload) <= self._diagnoser.max_accepted_bytes
        link.publish(OutgoingMessage(topic, payload, retain, is_qos_0=is_qos_0))
        return True

    def acknowledge(self, receipts: Collection[Receipt]) -> None:
        """Acknowledge messages of a persistent session. Receipts of old connections are ignored."""
        if self._link:
            self._link.acknowledge(receipts)

    def abort(self, reason: str) -> None:
        """End the current connection with a network failure that gives `reason`."""
        if self._link:
            self._link.fail(create_failure("network", reason.rstrip(".")))

    def pause_reading(self) -> None:
        """Leave incoming packets with the broker, until `resume_reading` or a reconnect."""
        if self._link:
            self._link.set_reading(False)

    def resume_reading(self) -> None:
        """Undo `pause_reading`."""
        if self._link:
            self._link.set_reading(True)

    async def drain(self) -> None:
        """Wait until no message is pending, or the connection ends."""
        while self.connected and self.pending_count:
            self.resume_reading()
            await asyncio.sleep(0.01)

    async def _run_supported_version(self) -> tuple[Link, Failure]:
        if self._is_v5_refused:
            link, failure = await self._run_link(is_v5=False)
            self._is_v5_refused = self._failover.is_active or not link.is_version_suspect
            return link, failure
        link, failure = await self._run_link(is_v5=True)
        self._is_v5_refused = link.is_version_refused
        # After MQTT 5 has worked, a handshake without a reply is more likely an outage.
        self._v5_retry_count = _MAX_V5_RETRIES if link.is_accepted else self._v5_retry_count - 1
        if self._is_v5_refused or (link.is_version_suspect and self._v5_retry_count < 0):
            await asyncio.sleep(self._settings.profile.min_connect_interval)
            return await self._run_link(is_v5=False)
        return link, failure

    async def _run_link(self, is_v5: bool) -> tuple[Link, Failure]:
        self._settings.client_id = self._options["client_id"] or f"armful{secrets.token_hex(8)}"
        timeout = self._failover.limit_handshake_timeout(_HANDSHAKE_TIMEOUT_SECONDS)
        link = Link(self._settings, self._handler, self._diagnoser, is_v5, self._arrival_count)
        self._link = link
        try:
            return link, await link.run(timeout)
        finally:
            self._link, self._arrival_count = None, link.arrival_count


def _is_stable(link: Link) -> bool:
    started = link.subscribed_at
    return started is not None and time.monotonic() - started > _STABLE_SECONDS
