"""A minimal MQTT 3.1.1 and 5 broker inside the engine's process, on loopback only.

It stores nothing. Instead it withholds the PUBACK of a device's message until the engine has
committed that message, so a crash loses nothing that was acknowledged.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any, cast

from msgspec import Struct
from paho.mqtt.client import topic_matches_sub
from paho.mqtt.matcher import MQTTMatcher

from armful.adapters.common.mqtt import packets
from armful.adapters.common.mqtt.packets import decode_varint, encode_packet, encode_publish
from armful.adapters.mqtt.bus import INBOUND_FILTERS
from armful.engine.protocol.errors import ArmfulError
from armful.engine.protocol.messages import MAX_MESSAGE_BYTES

_MAX_BODY_BYTES = 2 * MAX_MESSAGE_BYTES  # the engine rejects what is truncated to this
_MAX_BUFFERED_BYTES = 16 << 20
"""Per client: the bytes that await the engine, and the bytes that await the client."""
_MAX_ENGINE_IN_FLIGHT = 60_000
_MESSAGE_OVERHEAD_BYTES = 1024
_ENGINE = object()
"""The subscriber on `INBOUND_FILTERS` that stands for the engine, connected or not."""


class _Publication(Struct):
    sender: "_Client"
    topic: str
    payload: bytes
    reply: bytes
    """The PUBACK or PUBREC packet for the sender; empty at QoS 0."""
    is_done: bool = False


class _Router:
    """The subscriptions, the retained messages, and the messages that await the engine."""

    def __init__(self, engine_client_id: str) -> None:
        self.engine_client_id = engine_client_id
        self.clients: dict[str, _Client] = {}
        self.connections: set[_Client] = set()
        self.retained: dict[str, bytes] = {}
        self._subscribers: Any = MQTTMatcher()  # type: ignore[no-untyped-call]
        self._engine: _Client | None = None
        self._queue: deque[_Publication] = deque()
        self._in_flight: dict[int, _Publication] = {}
        self._packet_id = 0
        for topic_filter in INBOUND_FILTERS if engine_client_id else ():
            self._subscribers[topic_filter] = {_ENGINE}

    def subscribe(self, client: "_Client", topic_filter: str) -> int:
        """Add a subscription, and return the granted QoS."""
        if client.client_id == self.engine_client_id and topic_filter in INBOUND_FILTERS:
            self._engine = client
            return 1
        try:
            self._subscribers[topic_filter].add(client)
        except KeyError:
            self._subscribers[topic_filter] = {client}
        client.filters.add(topic_filter)
        return 0  # a loopback connection loses no packets, and no session outlives it

    def unsubscribe(self, client: "_Client", topic_filter: str) -> None:
        if topic_filter in client.filters:
            client.filters.remove(topic_filter)
            self._subscribers[topic_filter].remove(client)
            if not self._subscribers[topic_filter]:
                del self._subscribers[topic_filter]

    def remove(self, client: "_Client") -> None:
        self.connections.discard(client)
        for topic_filter in list(client.filters):
            self.unsubscribe(client, topic_filter)
        if self.clients.get(client.client_id or "") is client:
            del self.clients[client.client_id or ""]
        if client is self._engine:
            self._queue.extendleft(reversed(self._in_flight.values()))
            self._engine, self._in_flight = None, {}

    def route(self, publication: _Publication) -> None:
        subscribers = set().union(*self._subscribers.iter_match(publication.topic))
        for client in subscribers - {_ENGINE}:
            client.deliver(publication.topic, publication.payload)
        if _ENGINE in subscribers:
            self._queue.append(publication)
            self.send_to_engine()
        else:
            publication.sender.complete(publication)

    def send_to_engine(self) -> None:
        while self._engine and self._queue and len(self._in_flight) < _MAX_ENGINE_IN_FLIGHT:
            self._packet_id = self._packet_id % packets.MAX_PACKET_ID + 1
            if self._packet_id not in self._in_flight:
                each = self._in_flight[self._packet_id] = self._queue.popleft()
                is_v5 = self._engine.is_v5
                packet = encode_publish(each.topic, each.payload, self._packet_id, False, is_v5)
                self._engine.write(packet)

    def acknowledge(self, client: "_Client", packet_id: int) -> None:
        if client is self._engine and (publication := self._in_flight.pop(packet_id, None)):
            publication.sender.complete(publication)
            self.send_to_engine()


class _Client(asyncio.Protocol):
    """The broker's side of one connection."""

    def __init__(self, router: _Router) -> None:
        self._router = router
        self._reader = packets.PacketReader(_MAX_BODY_BYTES)
        self._publications: deque[_Publication] = deque()
        self._pending_bytes = 0
        self._output: list[bytes] = []
        self.client_id: str | None = None
        self.filters: set[str] = set()
        self.is_v5 = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._router.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._router.remove(self)

    def data_received(self, data: bytes) -> None:
        try:
            if self.client_id is None and not self._reader.has_data and data[0] != 0x10:
                raise ValueError("the first packet is not CONNECT")
            for first_byte, body in self._reader.feed(data):
                self._handle_packet(first_byte, body)
        except (ValueError, IndexError):
            self._flush()
            self.transport.close()

    def write(self, packet: bytes) -> None:
        if not self._output:
            asyncio.get_running_loop().call_soon(self._flush)
        self._output.append(packet)

    def deliver(self, topic: str, payload: bytes, retained: bool = False) -> None:
        has_space = self.transport.get_write_buffer_size() < _MAX_BUFFERED_BYTES
        if has_space and len(payload) <= MAX_MESSAGE_BYTES:  # a longer one can be truncated
            self.write(encode_publish(topic, payload, 0, retained, self.is_v5))

    def complete(self, publication: _Publication) -> None:
        """Acknowledge `publication` as soon as all of this client's earlier ones are."""
        publication.is_done = True
        while self._publications and self._publications[0].is_done:
            done = self._publications.popleft()
            self._pending_bytes -= len(done.payload) + _MESSAGE_OVERHEAD_BYTES
            self.write(done.reply)
        if self._pending_bytes < _MAX_BUFFERED_BYTES:
            self.transport.resume_reading()

    def _flush(self) -> None:
        output, self._output = self._output, []
        if not self.transport.is_closing():
            self.transport.write(b"".join(output))

    def _handle_packet(self, first_byte: int, body: bytes) -> None:
        match first_byte >> 4:
            case packets.CONNECT if self.client_id is None:
                self._handle_connect(body)
            case packets.PUBLISH:
                self._handle_publish(first_byte, body)
            case packets.PUBACK:
                self._router.acknowledge(self, int.from_bytes(body[:2]))
            case packets.PUBREL:
                self.write(encode_packet(packets.PUBCOMP << 4, body[:2]))
            case packets.SUBSCRIBE:
                self._handle_subscribe(body)
            case packets.UNSUBSCRIBE:
                filters = list(self._iter_filters(body, option_bytes=0))
                for topic_filter in filters:
                    self._router.unsubscribe(self, topic_filter)
                codes = bytes(1 + len(filters)) * self.is_v5
                self.write(encode_packet(packets.UNSUBACK << 4, body[:2] + codes))
            case packets.PINGREQ:
                self.write(encode_packet(packets.PINGRESP << 4, b""))
            case _:
                raise ValueError("DISCONNECT, or an unexpected packet")

    def _handle_connect(self, body: bytes) -> None:
        _, position = _decode_string(body, 0)
        self.is_v5 = body[position] == 5
        client_id, _ = _decode_string(body, self._skip_properties(body, position + 4))
        self.client_id = client_id or f"anonymous-{id(self):x}"
        if previous := self._router.clients.get(self.client_id):
            if previous.is_v5:
                previous.transport.write(encode_packet(packets.DISCONNECT << 4, b"\x8e\0"))
            previous.transport.close()
            self._router.remove(previous)
        self._router.clients[self.client_id] = self
        properties = b"\x2a\0"  # Shared Subscription Available = 0
        if not client_id:  # Assigned Client Identifier
            properties += b"\x12" + len(self.client_id).to_bytes(2) + self.client_id.encode()
        suffix = (len(properties).to_bytes(1) + properties) * self.is_v5
        self.write(encode_packet(packets.CONNACK << 4, b"\0\0" + suffix))

    def _handle_publish(self, first_byte: int, body: bytes) -> None:
        topic, packet_id, payload = packets.decode_publish(first_byte, body, self.is_v5)
        if "+" in topic or "#" in topic:
            raise ValueError("a topic name contains a wildcard")
        if first_byte & 1 and payload:
            self._router.retained[topic] = payload
        elif first_byte & 1:
            self._router.retained.pop(topic, None)
        reply_type = packets.PUBREC if first_byte & 4 else packets.PUBACK
        reply = encode_packet(reply_type << 4, packet_id.to_bytes(2)) if packet_id else b""
        publication = _Publication(self, topic, payload, reply)
        self._publications.append(publication)
        self._pending_bytes += len(payload) + _MESSAGE_OVERHEAD_BYTES
        if self._pending_bytes >= _MAX_BUFFERED_BYTES:
            self.transport.pause_reading()
        self._router.route(publication)

    def _handle_subscribe(self, body: bytes) -> None:
        router, filters = self._router, list(self._iter_filters(body, option_bytes=1))
        codes = bytes(router.subscribe(self, topic_filter) for topic_filter in filters)
        self.write(encode_packet(packets.SUBACK << 4, body[:2] + b"\0" * self.is_v5 + codes))
        for topic_filter in self.filters.intersection(filters):
            has_wildcard = "+" in topic_filter or "#" in topic_filter
            for topic in router.retained if has_wildcard else [topic_filter]:
                if topic in router.retained and topic_matches_sub(topic_filter, topic):
                    self.deliver(topic, router.retained[topic], retained=True)
        router.send_to_engine()

    def _iter_filters(self, body: bytes, option_bytes: int) -> Iterator[str]:
        position = self._skip_properties(body, 2)
        while position < len(body):
            topic_filter, position = _decode_string(body, position)
            position += option_bytes
            yield topic_filter

    def _skip_properties(self, body: bytes, position: int) -> int:
        return sum(decode_varint(body, position)) if self.is_v5 else position


def _decode_string(body: bytes, position: int) -> tuple[str, int]:
    end = position + 2 + (body[position] << 8 | body[position + 1])
    return body[position + 2 : end].decode(), end


@asynccontextmanager
async def run_embedded_broker(port: int, engine_client_id: str = "") -> AsyncIterator[str]:
    """Listen on `port` of 127.0.0.1 (0 selects a free port), and yield the broker's URL.

    Devices' messages are acknowledged only after the client `engine_client_id` acknowledges them.
    """
    router, loop = _Router(engine_client_id), asyncio.get_running_loop()
    try:
        server = await loop.create_server(lambda: _Client(router), "127.0.0.1", port, backlog=1024)
    except OSError as error:
        raise ArmfulError(
            f"The embedded broker cannot listen on port {port}: {error}. If a broker "
            f"runs there, use --broker mqtt://127.0.0.1:{port}; or choose another --port."
        ) from None
    try:
        yield f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        await asyncio.sleep(0.01)  # deliver the last acknowledgements
        for client in list(router.connections):
            client.transport.close()
