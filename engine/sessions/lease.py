"""An issued decision, and the labels that have arrived for it."""

from collections.abc import Iterable, Sequence
from functools import cache
from struct import Struct as Packer
from typing import Generic

import numpy as np
from msgspec import Struct, field

from armful.engine.core.arrays import Floats, Ints
from armful.engine.core.policy import DecisionT
from armful.engine.metrics import Stratum
from armful.engine.protocol.messages import Event

_UNKNOWN_OFFSET_BASE = 2.0**32  # above any offset: such a row is ordered by its seq
_MAX_DEDUPLICATED_OFFSET = 2**20
_MAX_ORIGINS = 64


@cache
def get_row_packer(value_count: int) -> Packer:
    """Return the format of a row: a position, then `value_count` values, as doubles."""
    return Packer(f"<{1 + value_count}d")


def unpack_rows(data: bytes | bytearray, value_count: int) -> Floats:
    """Return the packed rows `data` as a read-only table, with the positions in column 0."""
    return np.frombuffer(bytes(data), "<f8").reshape(-1, 1 + value_count)


class Lease(Struct, Generic[DecisionT], array_like=True, omit_defaults=True):
    """Stored by position: append new fields, with defaults."""

    decision: DecisionT
    """Its note is in encoded form."""
    steps: int
    start: int
    """The device's step count when the lease began."""
    end_time: float | None = None
    pick_count: int = 0
    label_count: int = 0
    is_final: bool = False
    """Whether the policy has been told that the lease is over."""
    is_closed: bool = False
    """Whether `decision` has been reduced to what late labels need."""
    stratum: Stratum | None = None
    labelled_offsets: dict[str, bytearray] = field(default_factory=dict)
    """For each origin, a bitmap of the offsets whose loss has been counted."""
    pending_feedback_offsets: list[int] = field(default_factory=list)
    label_rows: bytearray = field(default_factory=bytearray)
    """The packed labels that the policy has not observed."""
    feedback_rows: bytearray = field(default_factory=bytearray)
    """The packed full feedback that the policy has not observed."""

    @property
    def is_complete(self) -> bool:
        """Whether every pick so far has its label, and its full feedback if that was requested."""
        pending = self.pending_feedback_offsets
        return self.label_count >= self.pick_count and not (
            pending and pending[0] < self.pick_count
        )

    @property
    def unobserved_bytes(self) -> int:
        """The size of the rows that the policy has not observed."""
        return len(self.label_rows) + len(self.feedback_rows)

    def mark_labelled(self, events: Sequence[Event]) -> set[int]:
        """Record that the picks of `events` have a loss. Return the indices of repeated ones.

        An event with no `origin` is always new, because a restarted device may reuse offsets.
        """
        bitmaps, repeated_indices = self.labelled_offsets, set()
        for event_index, event in enumerate(events):
            origin, offset = event.origin, event.offset
            if origin is None or offset is None or offset >= _MAX_DEDUPLICATED_OFFSET:
                continue
            if (bitmap := bitmaps.get(origin)) is None:
                if len(bitmaps) >= _MAX_ORIGINS:
                    del bitmaps[next(iter(bitmaps))]
                bitmap = bitmaps[origin] = bytearray()
            index, mask = offset >> 3, 1 << (offset & 7)
            if index >= len(bitmap):
                bitmap += bytes(index + 1 - len(bitmap))
            elif bitmap[index] & mask:
                repeated_indices.add(event_index)
            bitmap[index] |= mask
        return repeated_indices

    def add_labels(self, events: Sequence[Event], columns: Sequence[Iterable[float]]) -> None:
        """Append a row for each of `events`. Each of `columns` has one value per event."""
        positions: list[float] = []
        label_count, pick_count = self.label_count, self.pick_count
        for event in events:
            label_count += 1
            if (offset := event.offset) is None:
                positions.append(_UNKNOWN_OFFSET_BASE + event.seq)
                offset = label_count - 1
            else:
                positions.append(offset)
            if offset >= pick_count:
                pick_count = offset + 1
        self.label_count, self.pick_count = label_count, pick_count
        self.label_rows += b"".join(map(get_row_packer(len(columns)).pack, positions, *columns))

    def get_labels(self, value_count: int) -> tuple[Ints, Floats]:
        """Return the unobserved labels' ascending offsets, and their rows of values."""
        offsets, rows = _sort_rows(self.label_rows, value_count)
        is_unknown = offsets >= _UNKNOWN_OFFSET_BASE
        if unknown_count := np.count_nonzero(is_unknown):
            offsets[is_unknown] = np.arange(self.label_count - unknown_count, self.label_count)
            order = offsets.argsort(kind="stable")
            return offsets[order], rows[order]
        return offsets, rows

    def get_feedback(self, value_count: int) -> tuple[Ints, Floats]:
        """Return the unobserved full feedback's ascending offsets, and its rows of values."""
        return _sort_rows(self.feedback_rows, value_count)

    def clear_rows(self) -> None:
        """Discard the unobserved labels and full feedback."""
        self.label_rows.clear()
        self.feedback_rows.clear()


def _sort_rows(data: bytearray, value_count: int) -> tuple[Ints, Floats]:
    if not data:
        return np.empty(0, np.int64), np.empty((0, value_count))
    table = unpack_rows(data, value_count)
    table = table.take(table[:, 0].argsort(kind="stable"), axis=0)
    return table[:, 0].astype(np.int64), table[:, 1:].copy()
