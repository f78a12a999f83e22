"""Batches spooled events into messages, and resends them until acknowledged (go-back-N)."""

from collections import deque
from math import inf
from typing import NamedTuple

from armful.adapters.client.faults import FaultTracker
from armful.adapters.client.flow_control import FlowController
from armful.adapters.client.spool import Segment, Spool
from armful.adapters.common.mqtt import MqttConnection

_MAX_IN_FLIGHT_MESSAGES = 8  # a broker drops what overflows its queue
_ENVELOPE_BYTES = 32
_LOSSES_BEFORE_FAULT = 3
_LOSSES_BEFORE_DROP = 5
_ALWAYS_DELIVERABLE_BYTES = 1024
_FAULT_SECONDS = 300.0


class Cursor(NamedTuple):
    """A byte position in a segment, and the seq of the event that starts there."""

    position: int
    seq: int


class SentMessage(NamedTuple):
    end: Cursor
    size: int
    event_count: int
    sent_at: float
    in_flight_bytes: int
    is_placeholder: bool


class SpoolUploader:
    """Sends the oldest segment first. `min_interval` is the seconds between partial batches."""

    def __init__(
        self,
        spool: Spool,
        connection: MqttConnection,
        topic: str,
        faults: FaultTracker,
        min_interval: float,
    ) -> None:
        self._spool, self._connection, self._topic, self._faults = spool, connection, topic, faults
        self._min_interval = min_interval
        self._flow = FlowController()
        self._segment: Segment | None = None
        self._acknowledged = self._sent = Cursor(0, 0)
        self._in_flight: deque[SentMessage] = deque()
        self._due_seq = -1
        self._progress_at = self._last_sent_at = -inf
        self._oversize_loss_count = self._silent_loss_count = 0

    def request_flush(self) -> None:
        """Make every event so far due, even if it does not fill a message."""
        self._due_seq = self._spool.last_seq

    def get_timeout_time(self) -> float:
        """Return the time at which the oldest unacknowledged message is overdue, or infinity."""
        if not self._in_flight:
            return inf
        return self._progress_at + self._flow.compute_timeout(self._get_in_flight_bytes())

    @property
    def is_retrying(self) -> bool:
        """Whether no message has been acknowledged since the last loss."""
        return self._flow.consecutive_loss_count > 0

    def apply_ack(self, boot: str, seq: int, now: float) -> bool:
        """Return whether the acknowledgement covers a message that was in flight."""
        self._spool.acknowledge(boot, seq)
        in_flight, count = self._in_flight, len(self._in_flight)
        while in_flight and self._segment and self._segment.boot == boot:
            if in_flight[0].end.seq > seq + 1:
                break
            message = in_flight.popleft()
            self._acknowledged, self._progress_at = message.end, now
            self._oversize_loss_count = self._silent_loss_count = 0
            self._flow.record_delivery(message.size, message.in_flight_bytes, now - message.sent_at)
            self._faults.clear_fault("upload")
            if message.is_placeholder:
                self._spool.count_dropped(1, "an event is too large for the broker")
                self._faults.set_fault(
                    "oversized event",
                    "An event exceeds the broker's maximum packet size, and was dropped. Record "
                    "smaller predictions, or raise the limit.",
                    _FAULT_SECONDS,
                )
        return len(in_flight) < count

    def handle_silent_loss(self) -> None:
        """Resend, because the engine answered a later hello but not the oldest message."""
        if self._in_flight:
            self._record_loss(self._in_flight[0], may_be_oversized=True)
            self._silent_loss_count += 1
        if self._silent_loss_count >= _LOSSES_BEFORE_FAULT:
            self._faults.set_fault(
                "upload",
                "The engine answers hellos, but does not acknowledge events. Check that the "
                f"broker's ACL allows {self._topic}, and its maximum packet size.",
            )

    def handle_disconnect(self, may_be_oversized: bool) -> None:
        if self._in_flight:
            self._record_loss(max(self._in_flight, key=lambda each: each.size), may_be_oversized)

    def send_batches(self, now: float) -> float:
        """Publish what the window allows. Return the time at which to call again, or infinity."""
        spool = self._spool
        while segment := spool.get_oldest_segment():
            if segment is not self._segment:
                self._segment = segment
                self._acknowledged = self._sent = Cursor(0, segment.first_seq)
                self._in_flight.clear()
            if spool.delete_if_acknowledged(segment, self._acknowledged.position):
                continue
            broker_limit = self._connection.get_max_payload_bytes(self._topic) - _ENVELOPE_BYTES
            max_bytes = min(self._flow.message_bytes, broker_limit)
            unsent_bytes = segment.size - self._sent.position
            if unsent_bytes <= 0 or self._is_window_full(max_bytes):
                break
            if unsent_bytes < max_bytes and len(spool.segments) == 1:
                if segment.boot == spool.boot and self._sent.seq > self._due_seq:
                    break
                if now < self._last_sent_at + self._min_interval:
                    return self._last_sent_at + self._min_interval
            if lines := spool.read_lines(segment, self._sent.position, max_bytes):
                self._send_lines(segment, lines, broker_limit, now)
            else:
                spool.drop_unreadable(segment)
        return inf

    def _send_lines(self, segment: Segment, lines: bytes, broker_limit: int, now: float) -> None:
        start, event_count = self._sent, lines.count(b"\n")
        self._sent = Cursor(start.position + len(lines), start.seq + event_count)
        if not self._in_flight:
            self._progress_at = now
            if self._sent.seq <= self._spool.get_acknowledged_seq(segment.boot) + 1:
                self._acknowledged = self._sent
                return
        # One event that no message can carry must not block all later ones. A placeholder takes
        # its seq, and the event counts as dropped once that is acknowledged.
        is_placeholder = len(lines) > broker_limit or (
            self._oversize_loss_count >= _LOSSES_BEFORE_DROP and self._is_suspect(len(lines))
        )
        if is_placeholder := is_placeholder and event_count == 1:
            lines = b'{"seq":%d,"boot":"%b","decision":0,"picks":0}\n' % (
                start.seq,
                segment.boot.encode(),
            )
        events = lines[1:-1].replace(b"\n", b",")
        payload = b'[{"first_seq":%d,%b]' % (self._acknowledged.seq, events)
        in_flight_bytes = self._get_in_flight_bytes() + len(lines)
        self._in_flight.append(
            SentMessage(self._sent, len(lines), event_count, now, in_flight_bytes, is_placeholder)
        )
        self._last_sent_at = now
        self._connection.publish(self._topic, payload)

    def _record_loss(self, message: SentMessage, may_be_oversized: bool) -> None:
        if may_be_oversized and message.event_count == 1 and self._is_suspect(message.size):
            self._oversize_loss_count += 1
        self._flow.record_loss(message.size)
        self._due_seq = self._spool.last_seq
        self._sent = self._acknowledged
        self._in_flight.clear()

    def _is_suspect(self, size: int) -> bool:
        return size > max(self._flow.max_delivered_bytes, _ALWAYS_DELIVERABLE_BYTES)

    def _is_window_full(self, message_bytes: int) -> bool:
        return bool(self._in_flight) and (
            self._flow.consecutive_loss_count > 0  # one message at a time, until one is delivered
            or len(self._in_flight) >= _MAX_IN_FLIGHT_MESSAGES
            or self._get_in_flight_bytes() + message_bytes > self._flow.window_bytes
        )

    def _get_in_flight_bytes(self) -> int:
        return sum(message.size for message in self._in_flight)
