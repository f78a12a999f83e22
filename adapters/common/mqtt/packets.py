"""MQTT framing, and the PUBLISH and PUBACK packets, without I/O.

paho buffers a packet of any size, makes three system calls to read one, and cannot expire an
unacknowledged publish. So these two packet types bypass it, and it handles all the others.
"""

from collections.abc import Iterator

CONNECT, CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP = range(1, 8)
SUBSCRIBE, SUBACK, UNSUBSCRIBE, UNSUBACK, PINGREQ, PINGRESP, DISCONNECT = range(8, 15)

MAX_PACKET_ID = 0xFFFF
PUBLISH_OVERHEAD_BYTES = 10
"""The maximum size of a PUBLISH packet apart from its topic and payload."""


class PacketReader:
    """Splits a byte stream into packets, and truncates each body to `max_body_bytes`."""

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._chunks: list[bytes] = []
        self._missing_bytes = 0
        self._discard_bytes = 0

    @property
    def has_data(self) -> bool:
        """Whether part of a packet is buffered."""
        return bool(self._chunks)

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield the first byte and the body of each packet that `data` completes.

        Raises ValueError if the stream is not MQTT.
        """
        if self._discard_bytes:
            count = min(self._discard_bytes, len(data))
            data, self._discard_bytes = data[count:], self._discard_bytes - count
        if self._chunks:
            self._chunks.append(data)
            self._missing_bytes -= len(data)
            if self._missing_bytes > 0:
                return
            data, self._chunks = b"".join(self._chunks), []
        position, size = 0, len(data)
        while position < size:
            try:
                length, start = decode_varint(data, position + 1)
            except IndexError:
                length, start = 0, size + 1
            end = start + min(length, self._max_body_bytes)
            if end > size:
                self._chunks, self._missing_bytes = [data[position:]], end - size
                return
            yield data[position], data[start:end]
            position = start + length
        self._discard_bytes += position - size


def decode_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the variable byte integer at `position`, and the position after it."""
    if (value := data[position]) < 0x80:
        return value, position + 1
    value &= 0x7F
    for index in (1, 2, 3):
        value |= (data[position + index] & 0x7F) << 7 * index
        if data[position + index] < 0x80:
            return value, position + index + 1
    raise ValueError("a packet length has more than 4 bytes")


def encode_packet(first_byte: int, body: bytes) -> bytes:
    """Return `body` after its fixed header."""
    header, length = [first_byte], len(body)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    header.append(length)
    return bytes(header) + body


def decode_publish(first_byte: int, body: bytes, is_v5: bool) -> tuple[str, int, bytes]:
    """Return the topic, the packet id (0 at QoS 0) and the payload. Properties are skipped."""
    position = 2 + (body[0] << 8 | body[1])
    topic, packet_id = body[2:position].decode(errors="replace"), 0
    if first_byte & 0x06:
        packet_id = body[position] << 8 | body[position + 1]
        position += 2
    if is_v5:
        length, position = decode_varint(body, position)
        position += length
    return topic, packet_id, body[position:]


def encode_publish(topic: str, payload: bytes, packet_id: int, retain: bool, is_v5: bool) -> bytes:
    """Return a PUBLISH packet, at QoS 0 if `packet_id` is 0 and otherwise at QoS 1."""
    name = topic.encode()
    identifier = packet_id.to_bytes(2) if packet_id else b""
    body = b"".join((len(name).to_bytes(2), name, identifier, b"\0" * is_v5, payload))
    return encode_packet(PUBLISH << 4 | bool(packet_id) << 1 | retain, body)


def encode_puback(packet_id: int) -> bytes:
    """Return a successful PUBACK packet, which is the same in MQTT 3.1.1 and 5."""
    return b"\x40\x02" + packet_id.to_bytes(2)
