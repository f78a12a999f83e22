"""One network connection to a broker, from CONNECT until it closes."""

import asyncio
import ssl
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from msgspec import Struct
from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from armful.adapters.common.broker import Broker, BrokerProfile
from armful.adapters.common.mqtt import packets
from armful.adapters.common.mqtt.failures import (
    CloseDiagnoser,
    Failure,
    classify_reason_code,
    classify_socket_error,
    create_failure,
)
from armful.adapters.common.mqtt.publisher import OutgoingMessage, Publisher
from armful.adapters.common.mqtt.stream import PahoClient, Stream

Receipt = tuple[int, int]
"""A message's arrival number, which increases across connections, and its packet id."""

_HANDSHAKE_TIMEOUT_TICKS = 5
"""The timeout is counted in this many parts, so that a stalled event loop spends only one."""
_PUBACK_TIMEOUT_SECONDS = 1.9  # two timer periods
_TIMER_SECONDS = 1.0
_MAX_HEADER_BYTES = 1 << 17  # a topic and its properties
_UNSUPPORTED_VERSION = 0x84


class Handler(Protocol):
    """Callbacks of an MqttConnection. They run on the event loop and must not block."""

    def on_connected(self) -> None:
        """The subscriptions are active. Messages published before this call can be lost."""

    def on_disconnected(self, failure: Failure) -> None:
        """A connection ended, or an attempt to connect failed."""

    def on_message(self, topic: str, payload: bytes, retained: bool, receipt: Receipt) -> None:
        """A message arrived. In a persistent session, this can precede `on_connected`."""

    def on_publish_result(self, topic: str, payload: bytes, failure: Failure | None) -> None:
        """The broker accepted a message (`failure` is None), rejected it, or did not reply."""


class LinkSettings(Struct, kw_only=True):
    broker: Broker
    profile: BrokerProfile
    tls_context: ssl.SSLContext | None
    password: str | None
    client_id: str
    subscriptions: Mapping[str, int]
    optional_filters: Collection[str]
    persistent: bool
    keepalive: int
    max_payload_bytes: int


class Link:
    """Runs the MQTT protocol on one socket. `run` can be called once."""

    def __init__(
        self,
        settings: LinkSettings,
        handler: Handler,
        diagnoser: CloseDiagnoser,
        is_v5: bool,
        arrival_count: int,
    ) -> None:
        self._settings, self._handler, self._diagnoser = settings, handler, diagnoser
        self._is_v5 = is_v5
        self._loop = asyncio.get_running_loop()
        self._client = self._create_client()
        self._reader = packets.PacketReader(settings.max_payload_bytes + _MAX_HEADER_BYTES)
        self._stream: Stream | None = None
        self._result: asyncio.Future[Failure] = self._loop.create_future()
        self._send_handle: asyncio.Handle | None = None
        self._keepalive = settings.keepalive
        self._last_receive_time = self._last_ping_time = self._loop.time()
        self._ping_times: deque[float] = deque()
        self._ping_reply: tuple[float, float] | None = None  # when it was requested and received
        self._first_arrival = arrival_count + 1
        self.arrival_count = arrival_count
        self.publisher = Publisher(settings.profile, is_v5)
        self.publisher.retain_available &= not diagnoser.is_retain_rejected
        self._connect_time = self.handshake_seconds = 0.0
        self.is_accepted = False
        self.subscribed_at: float | None = None
        self.is_version_suspect = False
        """The failure could mean that the broker does not support this MQTT version."""
        self.is_version_refused = False
        self.is_closed_by_peer = False

    @property
    def is_open(self) -> bool:
        """Whether the subscriptions are active and the connection has not failed."""
        return self.subscribed_at is not None and not self._result.done()

    async def run(self, handshake_timeout: float) -> Failure:
        """Connect, subscribe, and return the failure that ends the connection."""
        try:
            await self._open_socket()
        except (OSError, ValueError) as error:
            return classify_socket_error(error)
        stream = self._stream = Stream(self._client.network_socket, self._on_data, self._on_error)
        stream.set_reading(True)
        self._write_control_packets()
        tick_count, self._connect_time = 0, self._loop.time()
        handshake_tick = handshake_timeout / _HANDSHAKE_TIMEOUT_TICKS
        try:
            while not self._result.done():
                timeout = handshake_tick if self.subscribed_at is None else _TIMER_SECONDS
                await asyncio.wait([self._result], timeout=timeout)
                if self.subscribed_at is not None:
                    self._check_timeouts(stream)
                elif (tick_count := tick_count + 1) == _HANDSHAKE_TIMEOUT_TICKS:
                    self.is_version_suspect = not self.is_accepted
                    request = "SUBSCRIBE" if self.is_accepted else "CONNECT"
                    self.fail(create_failure("network", f"The broker did not reply to {request}"))
            return self._result.result()
        finally:
            self._result.cancel()
            stream.write(packets.encode_packet(packets.DISCONNECT << 4, b""))
            stream.close()

    def fail(self, failure: Failure) -> None:
        """End the connection. Only the first failure is reported."""
        if not self._result.done():
            self._result.set_result(failure)

    def publish(self, message: OutgoingMessage) -> None:
        """Queue `message`, to be sent in the next event loop iteration if the limits allow."""
        self.publisher.queue.append(message)
        if self._send_handle is None:
            self._send_handle = self._loop.call_soon(self._send_queued)

    def acknowledge(self, receipts: Collection[Receipt]) -> None:
        """Send a PUBACK for each receipt from this connection, in arrival order."""
        # A packet id from an earlier connection can now identify a different message.
        first = self._first_arrival
        packet_ids = [each for arrival, each in sorted(receipts) if each and arrival >= first]
        if self._stream and packet_ids:
            self._stream.write(b"".join(map(packets.encode_puback, packet_ids)))

    def set_reading(self, is_reading: bool) -> None:
        """Start or stop reading. The handshake is always read."""
        if self._stream and self.is_open:
            self._stream.set_reading(is_reading)

    def _create_client(self) -> PahoClient:
        settings = self._settings
        path = settings.broker.get_websocket_path()
        client = PahoClient(
            CallbackAPIVersion.VERSION2,
            settings.client_id,
            clean_session=None if self._is_v5 else not settings.persistent,
            protocol=paho.MQTTv5 if self._is_v5 else paho.MQTTv311,
            transport="websockets" if path else "tcp",
            reconnect_on_failure=False,
        )
        client.username_pw_set(settings.broker.username, settings.password)
        if path:
            client.ws_set_options(path)
        if settings.tls_context:
            client.tls_set_context(settings.tls_context)
        client.on_connect = self._on_connack
        client.on_subscribe = self._on_suback
        client.on_disconnect = self._on_disconnect
        return client

    async def _open_socket(self) -> None:
        settings = self._settings
        options: dict[str, Any] = {}
        if self._is_v5:
            properties: Any = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            if settings.persistent:
                properties.SessionExpiryInterval = 0xFFFFFFFF
                properties.ReceiveMaximum = 60_000  # one commit can cover this many messages
            if settings.broker.get_websocket_path():
                # paho buffers a whole WebSocket frame, so PacketReader cannot truncate it in time.
                properties.MaximumPacketSize = 4 * settings.max_payload_bytes
            options = {"clean_start": not settings.persistent, "properties": properties}
        await self._client.open_socket(*settings.broker.get_address(), self._keepalive, **options)

    def _write_control_packets(self) -> None:
        self._client.loop_write()
        if self._stream and (output := self._client.memory_socket.output):
            self._stream.write(output)
            output.clear()

    def _send_queued(self) -> None:
        self._send_handle = None
        if self._stream and self.is_open:
            data, delay = self.publisher.encode_ready(self._loop.time())
            self._stream.write(data)
            self._stream.flush()
            if delay:
                self._send_handle = self._loop.call_later(delay, self._send_queued)

    def _check_timeouts(self, stream: Stream) -> None:
        now = self._loop.time()
        if not stream.is_reading:
            self._last_receive_time, self._ping_reply = now, None
        # A broker handles packets in order. So a publish that stays unacknowledged after the reply
        # to a later ping was dropped, whereas one that waits on a slow link was not.
        if self._ping_reply and now - self._ping_reply[1] > _PUBACK_TIMEOUT_SECONDS:
            failure = create_failure("network", "The broker did not acknowledge a publish")
            for message in self.publisher.expire(self._ping_reply[0]):
                self._handler.on_publish_result(message.topic, message.payload, failure)
            self._ping_reply = None
            self._resume_sending()
        oldest = self.publisher.get_oldest_send_time()
        is_overdue = (
            oldest is not None and now - oldest > _TIMER_SECONDS / 2 and not self._ping_reply
        )
        interval = _PUBACK_TIMEOUT_SECONDS if is_overdue else self._keepalive / 2
        if now - self._last_ping_time >= interval:
            self._last_ping_time = now
            self._ping_times.append(now)
            stream.write(packets.encode_packet(packets.PINGREQ << 4, b""))
        if now - self._last_receive_time > (timeout := 1.5 * self._keepalive):
            self.fail(create_failure("network", f"The broker sent nothing for {timeout:.0f} s"))

    def _resume_sending(self) -> None:
        if self.publisher.queue and self._send_handle is None:
            self._send_queued()

    def _on_data(self, data: bytes) -> None:
        self._last_receive_time = self._loop.time()
        try:
            for first_byte, body in self._reader.feed(data):
                if self._result.done():
                    return
                packet_type = first_byte >> 4
                if not self.is_accepted and packet_type != packets.CONNACK:
                    raise ValueError("its first packet is not CONNACK")
                if packet_type == packets.PUBLISH:
                    self._on_publish(first_byte, body)
                elif packet_type == packets.PUBACK:
                    self._on_puback(body)
                elif packet_type == packets.PINGRESP:
                    if self._ping_times:
                        reply = (self._ping_times.popleft(), self._last_receive_time)
                        self._ping_reply = self._ping_reply or reply
                else:
                    self._client.memory_socket.input += packets.encode_packet(first_byte, body)
                    self._client.loop_read()
                    self._write_control_packets()
        except Exception as error:  # also from a handler: a reconnect restores a known state
            self.is_version_suspect = not self.is_accepted
            self.fail(create_failure("protocol", f"Cannot process the broker's data: {error!r}"))
        self._resume_sending()

    def _on_publish(self, first_byte: int, body: bytes) -> None:
        topic, packet_id, payload = packets.decode_publish(first_byte, body, self._is_v5)
        self.arrival_count += 1
        receipt = (self.arrival_count, packet_id)
        if not self._settings.persistent:
            self.acknowledge([receipt])
        payload = payload[: self._settings.max_payload_bytes + 1]
        self._handler.on_message(topic, payload, bool(first_byte & 1), receipt)

    def _on_puback(self, body: bytes) -> None:
        if (message := self.publisher.in_flight.pop(body[0] << 8 | body[1], None)) is None:
            return
        failure = None
        if len(body) > 2 and body[2] >= 0x80:
            action = f"rejected a publish to {message.topic!r}"
            failure = classify_reason_code(action, PacketTypes.PUBACK, body[2])
        else:
            self._diagnoser.record_accepted(message)
        self._handler.on_publish_result(message.topic, message.payload, failure)

    def _on_error(self, error: Exception) -> None:
        if self._result.done():
            return
        failure = classify_socket_error(error)
        self.is_closed_by_peer = failure.cause == "network"
        # Some MQTT 3.1.1 brokers close the socket in response to an MQTT 5 CONNECT.
        self.is_version_suspect = self.is_closed_by_peer and not self.is_accepted
        self.fail(failure)

    def _on_connack(self, _client: Any, _data: Any, _flags: Any, code: Any, extra: Any) -> None:
        if code.is_failure:
            self.is_version_suspect = self.is_version_refused = code.value == _UNSUPPORTED_VERSION
            self._fail_with_code("refused the connection", PacketTypes.CONNACK, code, extra)
            return
        self.is_accepted = True
        self._keepalive = getattr(extra, "ServerKeepAlive", 0) or self._keepalive
        self.publisher.apply_connack(extra)
        self._client.subscribe(list(self._settings.subscriptions.items()))

    def _on_suback(self, _client: Any, _data: Any, _id: int, codes: Any, extra: Any) -> None:
        for topic_filter, code in zip(self._settings.subscriptions, codes, strict=False):
            if code.is_failure and topic_filter not in self._settings.optional_filters:
                action = f"rejected the subscription to {topic_filter!r}"
                self._fail_with_code(action, PacketTypes.SUBACK, code, extra)
                return
        self.subscribed_at = self._loop.time()
        self.handshake_seconds = self.subscribed_at - self._connect_time
        self._handler.on_connected()

    def _on_disconnect(self, _client: Any, _data: Any, flags: Any, code: Any, extra: Any) -> None:
        if flags.is_disconnect_packet_from_server:
            action = f"disconnected the client id {self._settings.client_id!r}"
            self._fail_with_code(action, PacketTypes.DISCONNECT, code, extra)
        elif not self._result.done():
            self.is_version_suspect = not self.is_accepted
            self.fail(create_failure("protocol", "The broker sent a malformed packet"))

    def _fail_with_code(self, action: str, packet_type: int, code: Any, properties: Any) -> None:
        detail = getattr(properties, "ReasonString", "")
        self.fail(classify_reason_code(action, packet_type, code.value, detail))
