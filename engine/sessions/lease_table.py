"""The lifecycle of a live device's leases.

A lease is current, then ended, then closed, then evicted, and after `label_timeout` expired.
Its labels reach the policy in every state but the last. Each state keeps less than the one
before, which bounds a snapshot's size however late the labels are:

    current, ended   the whole decision, with its note
    closed           the arms, and which offsets are labelled
    evicted          nothing; the session rebuilds a closed lease from the label itself
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic

from msgspec import Struct, field
from msgspec.structs import replace

from armful.engine.core.policy import DecisionT
from armful.engine.sessions.lease import Lease

MAX_CLOSED_LEASES = 64
MAX_RETAINED_BYTES = 1 << 20
"""The limit on the labels that are kept for a policy that keeps failing."""

_MAX_CLOSED_BITMAP_BYTES = 8192
_OVERRUN_LEASE_COUNT = 3  # a device may still be picking under this many earlier decisions
_EXPIRY_MARKS_PER_TIMEOUT = 16


class LeaseTable(Struct, Generic[DecisionT], omit_defaults=True):
    """One device's leases by decision id."""

    active: dict[int, Lease[DecisionT]] = field(default_factory=dict)
    """The leases that are not closed, and the closed ones that have new labels."""
    closed: dict[int, Lease[DecisionT]] = field(default_factory=dict)
    """Least recently labelled first."""
    first_decision_id: int = 1
    """The decision with which learning started."""
    min_decision_id: int = 1
    """Evicted leases below this id have expired, or precede a reset."""
    expiry_marks: list[tuple[int, float]] = field(default_factory=list)
    """Pairs of a decision id and its time, by which every earlier lease had ended."""

    def activate(self, decision_id: int) -> Lease[DecisionT] | None:
        """Move a closed lease to `active` and return it, or return None if there is none."""
        if lease := self.closed.pop(decision_id, None):
            self.active[decision_id] = lease
        return lease

    def add(self, decision_id: int, lease: Lease[DecisionT], now: float, timeout: float) -> None:
        """Add the new current lease, and expire those that ended over `timeout` seconds ago."""
        self.active[decision_id] = lease
        marks = self.expiry_marks
        if not marks or now - marks[-1][1] >= timeout / _EXPIRY_MARKS_PER_TIMEOUT:
            marks.append((decision_id, now))
        while now - marks[0][1] > timeout:
            self.min_decision_id = max(self.min_decision_id, marks.pop(0)[0])
        for leases in (self.active, self.closed):
            for old_id, old in list(leases.items()):
                is_expired = old.end_time is not None and now - old.end_time > timeout
                if (is_expired or old_id < self.min_decision_id) and not old.unobserved_bytes:
                    self.min_decision_id = max(self.min_decision_id, old_id + 1)
                    del leases[old_id]

    def postpone_leases(self, decision_id: int, step_count: int) -> None:
        """Start the leases after `decision_id` later, since it had `step_count` more picks."""
        for later_id, lease in self.active.items():
            if later_id > decision_id:
                lease.start += step_count

    def list_observable(
        self, now: float, timeout: float, max_open_count: int, close_all: bool
    ) -> list[tuple[int, bool]]:
        """Return each ended lease's id, oldest first, and whether it is now final."""
        open_count = sum(not lease.is_closed for lease in self.active.values())
        result = []
        for decision_id in sorted(self.active):
            lease = self.active[decision_id]
            if lease.end_time is not None:
                is_final = (
                    close_all
                    or lease.is_final
                    or lease.is_complete
                    or open_count >= max_open_count
                    or now - lease.end_time > timeout
                )
                result.append((decision_id, is_final))
                open_count -= not lease.is_closed
        return result

    def mark_observed(self, observable: list[tuple[int, bool]]) -> None:
        """Record that the policy has observed the result of `list_observable`."""
        for decision_id, is_final in observable:
            lease = self.active[decision_id]
            lease.clear_rows()
            if is_final and not lease.is_final:
                lease.is_final = True
                lease.decision = replace(lease.decision, note=None)  # type: ignore[type-var]

    def trim_unobserved(self, max_open_count: int) -> None:
        """Bound what is kept after a failed policy call, by discarding the oldest labels."""
        retained_bytes = sum(lease.unobserved_bytes for lease in self.active.values())
        excess_count = len(self.active) - max(max_open_count, 256)
        for index, decision_id in enumerate(sorted(self.active)):
            if retained_bytes <= MAX_RETAINED_BYTES and index >= excess_count:
                break
            retained_bytes -= self.active[decision_id].unobserved_bytes
            self.mark_observed([(decision_id, True)])

    def close_final_leases(
        self, current_id: int, reduce_decision: Callable[[DecisionT], DecisionT]
    ) -> None:
        """Close the final leases that have no unobserved labels, and evict the oldest closed."""
        for decision_id, lease in list(self.active.items()):
            may_overrun = decision_id > current_id - _OVERRUN_LEASE_COUNT and not lease.is_closed
            if lease.is_final and not may_overrun and not lease.unobserved_bytes:
                if not lease.is_closed:
                    lease.decision, lease.is_closed = reduce_decision(lease.decision), True
                self.closed[decision_id] = self.active.pop(decision_id)
        bitmap_bytes = _count_bitmap_bytes(self.closed.values())
        while len(self.closed) > MAX_CLOSED_LEASES or (
            bitmap_bytes > _MAX_CLOSED_BITMAP_BYTES and len(self.closed) > 1
        ):
            bitmap_bytes -= _count_bitmap_bytes([self.closed.pop(next(iter(self.closed)))])

    def iter_leases(self) -> Iterator[Lease[DecisionT]]:
        """Yield every lease that is not evicted."""
        yield from self.active.values()
        yield from self.closed.values()


def _count_bitmap_bytes(leases: Iterable[Lease[DecisionT]]) -> int:
    return sum([len(bitmap) for lease in leases for bitmap in lease.labelled_offsets.values()])
