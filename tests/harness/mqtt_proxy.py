"""A loopback proxy in front of an MQTT broker that injects seeded faults and enforces limits.

with MqttProxy(broker.port, seed=1, limits=Limits(max_packet_bytes=16384)) as proxy:
    ...  # connect to proxy.url
    proxy.faults = Faults(drop=0.1, reject=0.1)  # applies at once, from any thread
    proxy.faults = Faults()
    assert not proxy.violations
"""

import asyncio
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from armful.adapters.common.mqtt import packets
from armful.adapters.common.mqtt.packets import encode_packet

NOT_AUTHORIZED, QUOTA_EXCEEDED = 0x87, 0x97


@dataclass(frozen=True)
class Faults:
    """Probabilities are per packet."""

    drop: float = 0.0
    """Discard a PUBLISH in either direction, and acknowledge it to its sender."""
    drop_unacknowledged: float = 0.0
    """Discard a client's PUBLISH, and send no PUBACK."""
    reject: float = 0.0
    """Answer a client's PUBLISH with `reason_code`. In MQTT 3.1.1, disconnect instead."""
    reject_subscribe: float = 0.0
    reject_connect: float = 0.0
    disconnect: float = 0.0
    """Close the connection at a PUBLISH."""
    reason_code: int = NOT_AUTHORIZED
    delay_seconds: float = 0.0
    """The maximum of a uniform latency. Order is preserved."""
    bytes_per_second: float = 0.0
    """The bandwidth of each connection in each direction; 0 is unlimited."""
    topic_filter: Callable[[str], bool] = lambda topic: True
    """Selects the topics to which the PUBLISH faults apply."""


@dataclass(frozen=True)
class Limits:
    """Broker limits. Each violation is counted in `MqttProxy.violations`. 0 is unlimited."""

    max_packet_bytes: int = 0
    drop_oversized: bool = False
    """Acknowledge and discard an oversized PUBLISH, instead of disconnecting."""
    receive_maximum: int = 0
    retain_available: bool = True
    max_qos: int = 1
    announce: bool = True
    """Put the limits above in CONNACK, and give reason codes in DISCONNECT."""
    mqtt5: bool = True
    publishes_per_second: int = 0
    """Per connection, in both directions together. The excess is discarded."""
    bytes_per_second: int = 0
    """Per connection, in both directions together. The excess is only counted."""
    connects_per_second: int = 0
    """Per client id."""


# The published per-connection quotas; see docs/brokers.md.
AWS_IOT_CORE = Limits(
    max_packet_bytes=128 << 10,
    receive_maximum=100,
    publishes_per_second=100,
    bytes_per_second=512 << 10,
    connects_per_second=1,
)
AZURE_EVENT_GRID = Limits(
    max_packet_bytes=512 << 10,
    receive_maximum=100,
    retain_available=False,
    publishes_per_second=100,
    bytes_per_second=1_000_000,
    connects_per_second=1,
)


class MqttProxy:
    """Listens on `port` (by default a free one) and forwards to `broker_port`, on a thread."""

    def __init__(self, broker_port, *, seed=0, faults=None, limits=None, port=0):
        self.broker_port, self.port, self.seed = broker_port, port, seed
        self.faults, self.limits = faults or Faults(), limits or Limits()
        self.counts = Counter()
        """Connections, publishes ("publish_up", "publish_down") and injected faults, by name."""
        self.violations = Counter()
        self.max_publish_rate = 0
        """The most publishes that one connection carried in a second, if that rate is limited."""
        self.connect_times = {}
        self.connections = set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        listen = asyncio.start_server(self._accept, "127.0.0.1", self.port, backlog=2048)
        self._server = asyncio.run_coroutine_threadsafe(listen, self._loop).result()
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        async def shut_down():
            self._server.close()
            self._close_connections()
            if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(tasks, timeout=5)

        asyncio.run_coroutine_threadsafe(shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def disconnect_all(self):
        """Close every current connection."""
        self._loop.call_soon_threadsafe(self._close_connections)

    def _close_connections(self):
        for connection in self.connections:
            connection.closed.set()

    async def _accept(self, client_reader, client_writer):
        self.counts["connect"] += 1
        rng = random.Random(f"{self.seed}/{self.counts['connect']}")
        try:
            broker = await asyncio.open_connection("127.0.0.1", self.broker_port)
        except OSError:
            client_writer.close()
            return
        connection = _Connection(self, rng, client_writer, broker[1])
        self.connections.add(connection)
        try:
            await connection.run(client_reader, broker[0])
        finally:
            self.connections.remove(connection)


class _Connection:
    def __init__(self, proxy, rng, client_writer, broker_writer):
        self.proxy, self.rng = proxy, rng
        self.client, self.broker = client_writer, broker_writer
        self.closed = asyncio.Event()
        self.is_v5 = False
        self.in_flight = set()
        self.last_second = deque()
        self.last_second_bytes = 0

    async def run(self, client_reader, broker_reader):
        tasks = [
            asyncio.create_task(self.forward(client_reader, self.broker, self.filter_upstream)),
            asyncio.create_task(self.forward(broker_reader, self.client, self.filter_downstream)),
        ]
        await self.closed.wait()
        for task in tasks:
            task.cancel()
        self.client.close()
        self.broker.close()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result

    async def forward(self, source, destination, filter_packet):
        reader = packets.PacketReader(2**28)
        try:
            with suppress(OSError):
                while True:
                    rate = self.proxy.faults.bytes_per_second
                    if not (data := await source.read(int(rate / 10) + 1 if rate else 1 << 18)):
                        return
                    faults = self.proxy.faults
                    delay = len(data) / rate if rate else 0
                    if delay := delay + self.rng.uniform(0, faults.delay_seconds):
                        self.proxy.counts["delay"] += 1
                        await asyncio.sleep(delay)
                    output = []
                    for first_byte, body in reader.feed(data):
                        if not self.closed.is_set():
                            body = filter_packet(first_byte, body)
                            output += [] if body is None else [encode_packet(first_byte, body)]
                    destination.write(b"".join(output))
                    await destination.drain()
        finally:
            self.closed.set()

    def inject(self, fault):
        probability = getattr(self.proxy.faults, fault)
        is_injected = probability and self.rng.random() < probability
        self.proxy.counts[fault] += bool(is_injected)
        return is_injected

    def reply(self, packet_type, body):
        self.client.write(encode_packet(packet_type << 4, body))

    def disconnect_for(self, violation, reason_code):
        self.proxy.violations[violation] += 1
        if self.is_v5 and self.proxy.limits.announce:
            self.reply(packets.DISCONNECT, bytes([reason_code, 0]))
        self.closed.set()

    def is_over_rate(self, size):
        proxy, now = self.proxy, time.monotonic()
        limits = proxy.limits
        if not limits.publishes_per_second:
            return False
        while self.last_second and self.last_second[0][0] < now - 1:
            self.last_second_bytes -= self.last_second.popleft()[1]
        if len(self.last_second) >= limits.publishes_per_second:
            proxy.violations["publishes_per_second"] += 1
            return True
        self.last_second.append((now, size))
        self.last_second_bytes += size
        proxy.max_publish_rate = max(proxy.max_publish_rate, len(self.last_second))
        if 0 < limits.bytes_per_second < self.last_second_bytes:
            proxy.violations["bytes_per_second"] += 1
        return False

    def filter_upstream(self, first_byte, body):
        """Return the body to forward to the broker, or None."""
        packet_type = first_byte >> 4
        if packet_type == packets.CONNECT:
            return self.filter_connect(body)
        if packet_type == packets.PUBLISH:
            return self.filter_client_publish(first_byte, body)
        if packet_type == packets.SUBSCRIBE and self.inject("reject_subscribe"):
            position, count = sum(packets.decode_varint(body, 2)) if self.is_v5 else 2, 0
            while position < len(body):
                position, count = (
                    position + 3 + int.from_bytes(body[position : position + 2]),
                    count + 1,
                )
            code = self.proxy.faults.reason_code if self.is_v5 else 0x80
            self.reply(packets.SUBACK, body[:2] + b"\0" * self.is_v5 + bytes([code] * count))
            return None
        return body

    def filter_connect(self, body):
        proxy, now = self.proxy, time.monotonic()
        self.is_v5 = body[6] == 5
        position = sum(packets.decode_varint(body, 10)) if self.is_v5 else 10
        client_id = body[position + 2 :][: int.from_bytes(body[position : position + 2])]
        previous, proxy.connect_times[client_id] = proxy.connect_times.get(client_id, -1e9), now
        if self.is_v5 and not proxy.limits.mqtt5:
            refusal = b"\0\x01"
        elif (rate := proxy.limits.connects_per_second) and now - previous < 1 / rate:
            proxy.violations["connects_per_second"] += 1
            refusal = b"\0\x9f\0" if self.is_v5 else b"\0\x03"
        elif self.inject("reject_connect"):
            refusal = bytes([0, proxy.faults.reason_code, 0]) if self.is_v5 else b"\0\x05"
        else:
            return body
        self.reply(packets.CONNACK, refusal)
        self.closed.set()
        return None

    def filter_client_publish(self, first_byte, body):
        proxy, limits = self.proxy, self.proxy.limits
        topic, packet_id, _ = packets.decode_publish(first_byte, body, self.is_v5)
        proxy.counts["publish_up"] += 1
        size = len(encode_packet(first_byte, body))
        is_selected = proxy.faults.topic_filter(topic)
        puback = packet_id.to_bytes(2)
        is_oversized = 0 < limits.max_packet_bytes < size
        if is_oversized and not limits.drop_oversized:
            self.disconnect_for("max_packet_bytes", 0x95)
        elif first_byte & 1 and not limits.retain_available:
            self.disconnect_for("retain_available", 0x9A)
        elif (first_byte >> 1 & 3) > limits.max_qos:
            self.disconnect_for("max_qos", 0x9B)
        elif packet_id and 0 < limits.receive_maximum <= len(self.in_flight):
            self.disconnect_for("receive_maximum", 0x93)
        elif is_oversized or self.is_over_rate(size) or (is_selected and self.inject("drop")):
            if is_oversized:
                proxy.violations["max_packet_bytes"] += 1
            if packet_id:
                self.reply(packets.PUBACK, puback)
        elif is_selected and self.inject("drop_unacknowledged"):
            pass
        elif is_selected and self.inject("disconnect"):
            self.closed.set()
        elif is_selected and self.inject("reject"):
            if not self.is_v5:
                self.closed.set()
            elif packet_id:
                self.reply(packets.PUBACK, puback + bytes([proxy.faults.reason_code]))
        else:
            if packet_id:
                self.in_flight.add(packet_id)
            return body
        return None

    def filter_downstream(self, first_byte, body):
        """Return the body to forward to the client, or None."""
        packet_type, proxy = first_byte >> 4, self.proxy
        if packet_type == packets.CONNACK and self.is_v5 and len(body) > 2 and not body[1]:
            return body[:2] + self.announce_limits(body[2:])
        if packet_type == packets.PUBACK:
            self.in_flight.discard(int.from_bytes(body[:2]))
        elif packet_type == packets.PUBLISH:
            proxy.counts["publish_down"] += 1
            topic, packet_id, _ = packets.decode_publish(first_byte, body, self.is_v5)
            is_selected = proxy.faults.topic_filter(topic)
            if self.is_over_rate(len(body)) or (is_selected and self.inject("drop")):
                if packet_id:
                    self.broker.write(packets.encode_puback(packet_id))
                return None
        return body

    def announce_limits(self, encoded):
        limits, properties = self.proxy.limits, Properties(PacketTypes.CONNACK)
        properties.unpack(encoded)
        if limits.announce:
            if limits.max_packet_bytes:
                properties.MaximumPacketSize = limits.max_packet_bytes
            if limits.receive_maximum:
                properties.ReceiveMaximum = limits.receive_maximum
            if not limits.retain_available:
                properties.RetainAvailable = 0
            if not limits.max_qos:
                properties.MaximumQoS = 0
        return bytes(properties.pack())
