"""Classification of a device's events as new, duplicate or invalid."""

from collections import abc
from itertools import islice
from zlib import crc32

import msgspec
from msgspec import Struct, field

from armful.engine.protocol.messages import Ack, Boot, EventId
from armful.engine.sessions.decoding import EventT, MalformedEvent
from armful.engine.sessions.replies import Replies
from armful.engine.sessions.sequence import (
    FIRST_DIGEST_COUNT,
    LATEST_DIGEST_COUNT,
    MAX_GAPS,
    NEW,
    REUSED,
    Sequence,
)

MAX_BOOTS = 256
MAX_ARCHIVED_BOOTS = 4096
_BOOTS_WITH_DIGESTS = 2

_SEQ_REUSED_MESSAGE = (
    "This seq was already used for a different event, so this one is not counted. "
    "A device whose counter restarts must send a new boot."
)

_encode_canonical = msgspec.msgpack.Encoder(order="deterministic").encode


class EventDeduplicator(Struct, omit_defaults=True):
    """The sequences of one device. The encoded field names are the stored format."""

    boots: dict[Boot, Sequence] = field(default_factory=dict)
    """Least recently active first."""
    archived_missing_count: int = field(default=0, name="missing_earlier")
    archived_boots: dict[Boot, int] = field(default_factory=dict)
    """The acknowledged seq of each boot that was evicted from `boots`."""

    @property
    def missing_count(self) -> int:
        """The number of events that have not arrived although later ones have."""
        count = self.archived_missing_count
        for sequence in self.boots.values():
            if sequence.gaps or sequence.abandoned_count:
                count += sequence.missing_count
        return count

    def acknowledge(self, boot: Boot, replies: Replies) -> None:
        """Add the ack of `boot` to `replies`."""
        sequence = self.boots.get(boot)
        seq = sequence.acknowledged_seq if sequence else self.archived_boots.get(boot, -1)
        replies.acks[boot] = Ack(seq, boot)

    def mark_restored(self) -> None:
        """Record that events after the stored ones may have been acknowledged and lost."""
        for sequence in self.boots.values():
            sequence.restored_seq = sequence.next_seq

    def select_new_events(
        self, items: abc.Sequence[EventT | MalformedEvent], replies: Replies
    ) -> list[EventT]:
        """Return the valid events not received before. Add acks and errors to `replies`."""
        new_events = []
        updated_sequences: dict[Boot, Sequence] = {}
        index = 0
        while index < len(items):
            item, index = items[index], index + 1
            event: EventId | None
            if isinstance(item, MalformedEvent):
                if (event := item.identity) is None:
                    replies.reject(None, "bad_event", item.reason)
                    continue
            else:
                event = item
            if (sequence := updated_sequences.get(event.boot)) is None:
                sequence = updated_sequences[event.boot] = self._get_sequence(event.boot)
            if event.first_seq:
                # It is excluded from the digest, because it may grow between retransmissions.
                sequence.first_seq = max(sequence.first_seq, min(event.first_seq, event.seq))
                event.first_seq = 0
            status = sequence.add_event(event.seq, crc32(_encode_canonical(event)))
            if status == REUSED:
                replies.reject(event, "seq_reused", _SEQ_REUSED_MESSAGE)
            elif isinstance(item, MalformedEvent):
                replies.reject(event, "bad_event", item.reason)
            elif status == NEW:
                new_events.append(item)
                if run := _select_consecutive_events(items, index, item.boot, sequence.next_seq):
                    encoded = map(_encode_canonical, run[-LATEST_DIGEST_COUNT:])
                    sequence.append_events(len(run), [*map(crc32, encoded)])
                    new_events += run
                    index += len(run)
        for boot, sequence in updated_sequences.items():
            while len(sequence.gaps) > MAX_GAPS:
                low, high = sequence.abandon_oldest_gap()
                message = f"Over {MAX_GAPS} gaps are open, so seq {low} to {high - 1} is abandoned."
                replies.reject(EventId(seq=low, boot=boot), "gap_abandoned", message)
            if (seq := sequence.acknowledged_seq) >= 0:
                replies.acks[boot] = Ack(seq, boot)
        while len(self.boots) > MAX_BOOTS:
            self._archive_oldest_boot()
        return new_events

    def _get_sequence(self, boot: Boot) -> Sequence:
        if sequence := self.boots.pop(boot, None):
            self.boots[boot] = sequence
            return sequence
        for older in islice(reversed(self.boots.values()), _BOOTS_WITH_DIGESTS - 1, MAX_BOOTS):
            older.digests.clear()
        sequence = self.boots[boot] = Sequence(self.archived_boots.pop(boot, -1) + 1)
        return sequence

    def _archive_oldest_boot(self) -> None:
        boot = next(iter(self.boots))
        sequence = self.boots.pop(boot)
        self.archived_missing_count += sequence.missing_count
        self.archived_boots[boot] = sequence.acknowledged_seq
        if len(self.archived_boots) > MAX_ARCHIVED_BOOTS:
            del self.archived_boots[next(iter(self.archived_boots))]


def _select_consecutive_events(
    items: abc.Sequence[EventT | MalformedEvent], start: int, boot: Boot, seq: int
) -> list[EventT]:
    """Return the valid events of `boot` from index `start` that count up from `seq`."""
    run: list[EventT] = []
    for index in range(start, len(items) if seq >= FIRST_DIGEST_COUNT else 0):
        item = items[index]
        if (
            isinstance(item, MalformedEvent)
            or item.seq != seq
            or item.boot != boot
            or item.first_seq
        ):
            break
        run.append(item)
        seq += 1
    return run
