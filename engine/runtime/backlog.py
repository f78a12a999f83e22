"""The queues of received messages, dequeued round-robin so that no device starves another."""

from collections import deque
from collections.abc import Container
from itertools import islice

from msgspec import Struct, field

from armful.engine.ports import DeviceKey, Message

MAX_DEVICE_BYTES = 128 << 20
MAX_DEVICE_MESSAGES = 50_000
MAX_BYTES = 256 << 20
MAX_GROUP_DEVICES = 128
"""Each device in a commit adds a snapshot or two to the peak memory, which is rarely released."""

_MAX_BATCH_BYTES = 512 << 10
_MAX_GROUP_BYTES = 4 << 20


class _Queue(Struct):
    messages: deque[Message] = field(default_factory=deque)
    size: int = 0


class Backlog:
    """One queue for each device that has messages waiting."""

    def __init__(self) -> None:
        self._queues: dict[DeviceKey, _Queue] = {}
        self.size = 0
        """The total size of the queued payloads, in bytes."""

    def __bool__(self) -> bool:
        return bool(self._queues)

    def has_messages(self, excluded_devices: Container[DeviceKey]) -> bool:
        """Return whether any device outside `excluded_devices` has a message waiting."""
        return any(key not in excluded_devices for key in self._queues)

    def add_message(self, key: DeviceKey, message: Message) -> bool:
        """Queue `message`, or return False if the device's queue is full."""
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = _Queue()
        elif queue.size > MAX_DEVICE_BYTES or len(queue.messages) >= MAX_DEVICE_MESSAGES:
            return False
        queue.messages.append(message)
        queue.size += len(message.payload)
        self.size += len(message.payload)
        return True

    def take_group(self, excluded_devices: Container[DeviceKey]) -> dict[DeviceKey, list[Message]]:
        """Dequeue about `_MAX_BATCH_BYTES` per device. Requeue devices with remaining messages."""
        group: dict[DeviceKey, list[Message]] = {}
        target_size = self.size - _MAX_GROUP_BYTES
        keys = (key for key in self._queues if key not in excluded_devices)
        for key in list(islice(keys, MAX_GROUP_DEVICES)):
            queue = self._queues.pop(key)
            batch = group[key] = []
            initial_size = queue.size
            while queue.messages and initial_size - queue.size < _MAX_BATCH_BYTES:
                batch.append(queue.messages.popleft())
                queue.size -= len(batch[-1].payload)
            self.size -= initial_size - queue.size
            if queue.messages:
                self._queues[key] = queue
            if self.size <= target_size:
                break
        return group
