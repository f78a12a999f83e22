"""Under steady load, single events are held briefly, so that several share a commit and an ack.

A message that may cause a decision is never held, and releases its device's earlier ones.
"""

from collections.abc import Iterator, Sequence

import msgspec

from armful.engine.ports import DeviceKey, Message

TICK_SECONDS = 0.05
"""The interval at which to call `take_due_messages` while `is_enabled`."""

_MAX_HOLD_SECONDS = 0.5
_MIN_MESSAGES_PER_SECOND = 200
_MAX_STALL_COUNT = 4
_STALL_PAUSE_SECONDS = 5.0
_MAX_HELD_MESSAGES = 4096
_MAX_HELD_PAYLOAD_BYTES = 1024
_MAX_MERGED_EVENTS = 1000

_decode_json = msgspec.json.Decoder().decode


class MessageCoalescer:
    """Decides which received messages wait, and for how long."""

    def __init__(self) -> None:
        self.is_enabled = False
        self._held: dict[DeviceKey, list[Message]] = {}
        self._allowances: dict[DeviceKey, int] = {}
        self._received_count = self._held_count = self._stall_count = 0
        self._last_tick_time = self._release_time = self._resume_time = 0.0

    def set_allowance(self, key: DeviceKey, event_count: int) -> None:
        """Record that the device's next `event_count` steps cannot cause a decision."""
        self._allowances[key] = event_count - len(self._held.get(key, ()))

    def add_message(self, key: DeviceKey, message: Message) -> Sequence[Message]:
        """Return the device's messages to process now: none if `message` is held."""
        self._received_count += 1
        if not self.is_enabled:
            return (message,)
        allowance, payload = self._allowances.get(key, 0), message.payload
        is_step = (
            len(payload) <= _MAX_HELD_PAYLOAD_BYTES
            and payload.startswith(b"{")
            and b'"served"' in payload
        )
        if is_step and allowance > 0 and self._held_count < _MAX_HELD_MESSAGES:
            self._allowances[key] = allowance - 1
            self._held.setdefault(key, []).append(message)
            self._held_count += 1
            return ()
        self._allowances.pop(key, None)
        held = self._held.pop(key, [])
        self._held_count -= len(held)
        return [*held, message]

    def take_due_messages(self, now: float) -> dict[DeviceKey, list[Message]]:
        """Measure the load at monotonic time `now`, and return the messages to release."""
        elapsed, self._last_tick_time = now - self._last_tick_time, now
        is_busy = self._received_count >= _MIN_MESSAGES_PER_SECOND * elapsed / (1 + self.is_enabled)
        self._received_count = 0
        if not self.is_enabled:
            self.is_enabled, self._stall_count = is_busy and now >= self._resume_time, 0
        elif not is_busy:
            # One quiet tick can be network jitter. If that recurs within every hold, the senders
            # are waiting for acks, as under a broker's limit on in-flight messages.
            self._stall_count += 1
            if self._stall_count == _MAX_STALL_COUNT:
                self.is_enabled, self._resume_time = False, now + _STALL_PAUSE_SECONDS
        elif now >= self._release_time or self._held_count >= _MAX_HELD_MESSAGES:
            self._stall_count = 0
        else:
            return {}
        self._release_time = now + _MAX_HOLD_SECONDS
        return self.take_all_messages()

    def take_all_messages(self) -> dict[DeviceKey, list[Message]]:
        """Release every held message."""
        held, self._held, self._held_count = self._held, {}, 0
        if not self.is_enabled or len(self._allowances) > 4 * _MAX_HELD_MESSAGES:
            self._allowances = {}
        return held


def merge_payloads(messages: Sequence[Message]) -> Iterator[tuple[bool, bytes]]:
    """Yield (is_hello, payload) in order, with each run of single events joined into an array."""
    run: list[bytes] = []
    previous_hello = None
    for message in messages:
        payload, is_hello = message.payload, message.topic.endswith("/hello")
        if is_hello and payload == previous_hello:
            continue  # a device repeats its hello until it is answered
        previous_hello = payload if is_hello else None
        is_mergeable = len(messages) > 1 and not is_hello and _is_small_object(payload)
        if run and (not is_mergeable or len(run) == _MAX_MERGED_EVENTS):
            yield False, b"[%b]" % b",".join(run)
            run = []
        if is_mergeable:
            run.append(payload)
        else:
            yield is_hello, payload
    if run:
        yield False, b"[%b]" % b",".join(run)


def _is_small_object(payload: bytes) -> bool:
    """Return False also for invalid JSON, which would invalidate the whole array."""
    if len(payload) > _MAX_HELD_PAYLOAD_BYTES or not payload.startswith(b"{"):
        return False
    try:
        _decode_json(payload)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return False
    return True
