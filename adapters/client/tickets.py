"""Tickets: serializable references to predictions, for reporting delayed losses."""

import logging
import time
from time import monotonic
from typing import Any

import msgspec

from armful.engine.protocol.errors import ArmfulError
from armful.engine.protocol.messages import Offset, Seq, ShortText

logger = logging.getLogger("armful.client")

_RECENT_TICKET_COUNT = 10_000
_MAX_CLOCK_CORRECTIONS = 256
_encode = msgspec.json.Encoder().encode


class Ticket(msgspec.Struct, array_like=True, gc=False, omit_defaults=True):
    """Programs store tickets, so the field order is a format: append fields with defaults."""

    epoch: str | None
    decision: Seq
    offset: Offset
    picked_at: float
    served: Any
    """The served arm or, for a staged app, the round's actions and feedback."""
    origin: ShortText | None = None
    context: ShortText | None = None


def encode_ticket(ticket: Ticket) -> str:
    return _encode(ticket).decode()


def decode_ticket(text: Any) -> Ticket:
    try:
        return msgspec.json.decode(text, type=Ticket)
    except (msgspec.DecodeError, TypeError, UnicodeError):
        raise ArmfulError(f"{text!r} is neither a pick nor a pick's ticket.") from None


class TicketRegistry:
    """Rejects expired tickets, and tickets that this process has reported recently.

    A ticket's time is `clock_base + monotonic()`, so a step of the wall clock does not age it.
    The size of such a step is saved, for the tickets that are reported after a restart.
    """

    def __init__(self, lifetime: float, boot: str) -> None:
        self.clock_base = time.time() - monotonic()
        self.max_apparent_age = lifetime - self.clock_base
        """A ticket cannot have expired while `monotonic() - picked_at` is at most this."""
        self.clock_corrections: dict[str, int] = {}
        """By boot, the seconds to add to a ticket's time to get the wall clock's."""
        self._lifetime, self._boot = lifetime, boot
        self._recent_keys: set[tuple[int, float]] = set()
        self._older_keys: set[tuple[int, float]] = set()
        self._expired_count = 0

    def mark_reported(self, ticket: Ticket) -> bool:
        """Return False if `ticket` has expired or is already marked."""
        if monotonic() - ticket.picked_at > self.max_apparent_age and self._is_expired(ticket):
            return False
        recent_keys, key = self._recent_keys, (ticket.offset, ticket.picked_at)
        if key in recent_keys or key in self._older_keys:
            return False
        recent_keys.add(key)
        if len(recent_keys) >= _RECENT_TICKET_COUNT:
            self._recent_keys, self._older_keys = set(), recent_keys
        return True

    def record_clock_step(self) -> None:
        """Update `clock_corrections` from the wall clock's current reading."""
        if correction := round(time.time() - self.clock_base - monotonic()):
            corrections = self.clock_corrections | {self._boot: correction}
            self.clock_corrections = dict(list(corrections.items())[-_MAX_CLOCK_CORRECTIONS:])
        else:
            self.clock_corrections.pop(self._boot, None)

    def _is_expired(self, ticket: Ticket) -> bool:
        boot = (ticket.origin or "").partition(".")[0]
        if boot != self._boot:
            # Either clock may be wrong, so an earlier boot's ticket must be old by both.
            now = min(time.time(), self.clock_base + monotonic())
            if now - ticket.picked_at - self.clock_corrections.get(boot, 0) <= self._lifetime:
                return False
        self._expired_count += 1
        if self._expired_count.bit_count() == 1:
            logger.warning(
                "%d reports were rejected as older than ticket_lifetime=%g s",
                self._expired_count,
                self._lifetime,
            )
        return True
