"""Flow control of outgoing messages, without I/O."""

from collections import deque
from itertools import takewhile

from msgspec import Struct

from armful.adapters.common.broker import BrokerProfile
from armful.adapters.common.mqtt.packets import MAX_PACKET_ID, encode_publish

_BURST_SECONDS = 0.15


class OutgoingMessage(Struct, gc=False):
    topic: str
    payload: bytes
    retain: bool
    sent_at: float = 0.0
    is_qos_0: bool = False


class Publisher:
    """Queues messages, and encodes them as Receive Maximum and the publish rate allow."""

    def __init__(self, profile: BrokerProfile, is_v5: bool) -> None:
        self.max_in_flight, self.max_packet_bytes = profile.max_in_flight, profile.max_packet_bytes
        self.retain_available, self.max_qos = profile.retain_available, 1
        self.queue: deque[OutgoingMessage] = deque()
        self.in_flight: dict[int, OutgoingMessage] = {}
        """By packet id, oldest first."""
        self._interval = 1 / profile.max_publish_rate if profile.max_publish_rate else 0.0
        self._next_send_time = 0.0
        self._is_v5 = is_v5
        self._packet_id = 0

    def apply_connack(self, properties: object) -> None:
        """Lower the limits to those in the `properties` of a CONNACK packet."""
        self.max_in_flight = min(self.max_in_flight, getattr(properties, "ReceiveMaximum", 2**16))
        announced_bytes = getattr(properties, "MaximumPacketSize", 2**28)
        self.max_packet_bytes = min(self.max_packet_bytes, announced_bytes)
        self.retain_available &= bool(getattr(properties, "RetainAvailable", 1))
        self.max_qos = min(1, getattr(properties, "MaximumQoS", 1))

    def encode_ready(self, now: float) -> tuple[bytes, float]:
        """Dequeue and encode the messages that can be sent at monotonic time `now`.

        Also returns the seconds until the publish rate allows another, or 0 if it is no obstacle.
        """
        packets, delay = [], 0.0
        while self.queue and len(self.in_flight) < self.max_in_flight:
            if self._interval:
                if self._next_send_time > now:
                    delay = self._next_send_time - now
                    break
                earliest = max(self._next_send_time, now - _BURST_SECONDS)
                self._next_send_time = earliest + self._interval
            message, packet_id = self.queue.popleft(), 0
            if self.max_qos and not message.is_qos_0:
                packet_id = self._packet_id = self._packet_id % MAX_PACKET_ID + 1
                while packet_id in self.in_flight:
                    packet_id = self._packet_id = packet_id % MAX_PACKET_ID + 1
                message.sent_at = now
                self.in_flight[packet_id] = message
            retain = message.retain = message.retain and self.retain_available
            packets.append(
                encode_publish(message.topic, message.payload, packet_id, retain, self._is_v5)
            )
        return b"".join(packets), delay

    def get_oldest_send_time(self) -> float | None:
        """Return when the oldest unacknowledged message was sent, if there is one."""
        return next((message.sent_at for message in self.in_flight.values()), None)

    def expire(self, sent_before: float) -> list[OutgoingMessage]:
        """Remove and return the unacknowledged messages that were sent before that time."""
        expired = takewhile(lambda item: item[1].sent_at < sent_before, self.in_flight.items())
        return [self.in_flight.pop(packet_id) for packet_id, _ in list(expired)]
