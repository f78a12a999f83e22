"""The port through which the engine exchanges messages with devices."""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct


class Message(Struct, gc=False):
    """An MQTT message in either direction."""

    topic: str
    payload: bytes
    retain: bool = False
    receipt: Any = None
    """The value that the bus needs to acknowledge a received message."""


class Listener(Protocol):
    """The receiver of a bus's messages."""

    def receive(self, message: Message) -> None:
        """Queue `message`."""

    def connected(self) -> None:
        """Handle a new connection. Messages published before this call may have been lost."""

    @property
    def saturated(self) -> bool:
        """Whether the bus should pause reading."""


class Bus(Protocol):
    """A connection to a broker."""

    async def run(self, listener: Listener) -> None:
        """Deliver every `hello` and `loss` at least once, reconnecting, until cancelled."""

    async def publish(self, messages: Sequence[Message]) -> None:
        """Send `messages` in order. This may wait for buffer space, and may drop messages."""

    async def acknowledge(self, messages: Sequence[Message]) -> None:
        """Tell the broker that `messages` are stored or rejected, and need no redelivery."""
