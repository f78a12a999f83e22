"""The record that observers receive."""

from collections.abc import Sequence

from msgspec import Struct

from armful.engine.protocol.messages import Event


class Committed(Struct, frozen=True):
    """One device's part of one commit."""

    app: str
    device: str
    events: Sequence[Event]
    decisions: Sequence[bytes]
    """As JSON, exactly as published. An empty one means that the device was retired."""
    cost: float
    """The cost that this commit added to the ledger."""
    refused: int
    fault: str
    event_count: int = 0
