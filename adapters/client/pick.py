"""A pick, its event and its ticket."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from armful.adapters.client.runtime import DeviceRuntime
from armful.adapters.client.tickets import Ticket, decode_ticket, encode_ticket
from armful.engine.protocol.errors import ArmfulError
from armful.engine.protocol.messages import HostingDecisionMessage


class StepEvent(Struct, omit_defaults=True, gc=False):
    """The fields of `HostingEvent` that a step uses. By position, it is much faster to create."""

    seq: int
    decision: int
    offset: int
    served: str
    epoch: str | None = None
    origin: str | None = None
    context: str | None = None
    boot: str | None = None
    losses: dict[str, float] | None = None
    prediction_id: str | None = None
    predictions: dict[str, Any] | None = None


class Pick(Struct, gc=False):
    """Which model to serve on one input. Its models stay loaded until it is released."""

    arm: str
    model: Any
    """What the `load` callback returned for `arm`."""
    models: Mapping[str, Any]
    """The models to score on this input: `arm`, and other hosted arms, including shadow arms."""
    _event: StepEvent
    _picked_at: float
    _runtime: DeviceRuntime[HostingDecisionMessage]
    _tokens: object = None
    _needs_feedback: bool = False
    _is_reported: bool = False
    _has_ticket: bool = False
    """Until its ticket is read, a pick is deduplicated by `_is_reported`, which is faster."""

    @property
    def ticket(self) -> str:
        """Text that stands for this pick in `report` and `record`, even after a reboot."""
        ticket = build_ticket(self)
        if not self._has_ticket:
            with self._runtime.lock:
                self._has_ticket = True
                if self._is_reported:
                    self._runtime.tickets.mark_reported(ticket)
        return encode_ticket(ticket)

    def release(self) -> None:
        """Allow the models to be unloaded. `report`, `record` and dropping the pick do so too."""
        self._tokens = None


def build_ticket(pick: Pick) -> Ticket:
    """Return the ticket of `pick`."""
    event, picked_at = pick._event, pick._picked_at
    return Ticket(
        event.epoch,
        event.decision,
        event.offset,
        picked_at,
        event.served,
        event.origin,
        event.context,
    )


def decode_pick(text: object, runtime: DeviceRuntime[HostingDecisionMessage]) -> Pick:
    """Return the pick of the ticket `text`, with no models."""
    ticket = decode_ticket(text)
    if type(arm := ticket.served) is not str:
        raise ArmfulError(f"{text!r} is the ticket of a staged round, not of a pick.")
    event = StepEvent(
        0, ticket.decision, ticket.offset, arm, ticket.epoch, ticket.origin, ticket.context
    )
    return Pick(arm, None, {}, event, ticket.picked_at, runtime, _has_ticket=True)
