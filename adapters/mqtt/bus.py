"""The `Bus` port on one or more MQTT connections."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from zlib import crc32

import structlog

from armful.adapters.common.broker import Broker
from armful.adapters.common.mqtt import Failure
from armful.adapters.mqtt.channel import Channel
from armful.adapters.mqtt.presence import HEARTBEAT_SECONDS, PRESENCE_TOPIC, PresenceMonitor
from armful.engine.ports import Listener, Message
from armful.engine.protocol.topics import ROOT, build_topic

log = structlog.get_logger()

INBOUND_FILTERS = (build_topic("+", "+", "hello"), build_topic("+", "+", "loss"))


class MqttBus:
    """Persistent sessions on `broker`, which keeps each message until the engine acknowledges it.

    `client_id` applies unless `broker` sets one. With several connections, each has a numbered
    client id and a share of the incoming messages. Messages to one device use one connection.
    """

    def __init__(self, broker: Broker, client_id: str) -> None:
        self.broker = broker
        self.client_id = broker.client_id or client_id
        broker.get_address(), broker.create_tls_context(), broker.read_password()  # fail early
        self._connection_count = broker.connections or broker.get_profile().connection_count
        self.ready = asyncio.Event()
        """Set while every connection is subscribed."""
        self._channels: list[Channel] = []
        self._presence = PresenceMonitor()
        self._logged_failure: Failure | None = None

    async def run(self, listener: Listener) -> None:
        """Deliver messages to `listener`, and reconnect, until cancelled."""
        self._channels = [
            self._create_channel(index, listener) for index in range(self._connection_count)
        ]
        try:
            async with asyncio.TaskGroup() as tasks:
                for channel in self._channels:
                    tasks.create_task(channel.run())
                while True:
                    await self.ready.wait()
                    if not listener.saturated:  # its echo would not be read
                        self._send_heartbeat()
                    await asyncio.sleep(HEARTBEAT_SECONDS)
        finally:
            self.ready.clear()

    async def publish(self, messages: Sequence[Message]) -> None:
        """Queue `messages`, in order for each device, and wait while a queue is full."""
        if len(channels := self._channels) == 1:
            await channels[0].publish(messages)
        elif channels:
            for message in messages:
                device_prefix = message.topic.rpartition("/")[0].encode()
                await channels[crc32(device_prefix) % len(channels)].publish([message])

    async def acknowledge(self, messages: Sequence[Message]) -> None:
        """Tell the broker that `messages` need no redelivery."""
        by_connection = defaultdict(list)
        for message in messages:
            connection, receipt = message.receipt
            by_connection[connection].append(receipt)
        for connection, receipts in by_connection.items():
            connection.acknowledge(receipts)

    async def drain(self) -> None:
        """Withdraw the heartbeat, and wait until the broker has replied to every publish."""
        self._send_heartbeat(leaving=True)
        for channel in self._channels:
            await channel.drain()

    def get_problems(self) -> list[str]:
        """Describe the current failures. Other threads can call this."""
        channels = self._channels
        if not channels:
            return [f"not connected to {self.broker.get_display_url()}"]
        # One connection's problems stand for the others', which usually have the same cause.
        problems = next(filter(None, (channel.get_problems() for channel in channels)), [])
        if self._presence.is_echo_missing and not any(each.received_count for each in channels):
            problems.append(
                f"the broker delivers nothing to the engine, not even its heartbeat on "
                f"{PRESENCE_TOPIC}. Allow its user to read and write {ROOT}/# in the broker's ACL."
            )
        return problems + self._presence.get_problems()

    def _create_channel(self, index: int, listener: Listener) -> Channel:
        client_id, filters = self.client_id, list(INBOUND_FILTERS)
        if self._connection_count > 1:
            # The group is specific to this state, so a served backup takes no share of the events.
            group = f"armful{crc32(client_id.encode()):08x}"
            filters = [f"$share/{group}/{topic_filter}" for topic_filter in filters]
            client_id = f"{client_id}-{index}"
        side_topics = {PRESENCE_TOPIC: self._presence.receive} if index == 0 else {}
        return Channel(
            self.broker, client_id, filters, listener, side_topics, self._on_state_change
        )

    def _send_heartbeat(self, leaving: bool = False) -> None:
        if self.ready.is_set() and not self._presence.is_suspended:
            payload = self._presence.create_heartbeat(leaving=leaving)
            self._channels[0].connection.publish(PRESENCE_TOPIC, payload)

    def _on_state_change(self, failure: Failure | None) -> None:
        url = self.broker.get_display_url()
        if failure:
            if self.ready.is_set():
                self._presence.record_disconnect()
            self.ready.clear()
            if failure != self._logged_failure:
                log.warning(
                    "not connected", broker=url, cause=failure.cause, reason=failure.message
                )
            self._logged_failure = failure
        elif all(channel.connection.connected for channel in self._channels):
            self._logged_failure = None
            self.ready.set()
            log.info("serving", broker=url)
