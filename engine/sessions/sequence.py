"""The set of sequence numbers received from one boot, so that each event counts once."""

from bisect import bisect_right
from struct import pack, pack_into

from msgspec import Struct, field

MAX_GAPS = 1024

# Digests are kept for the first and the latest events of a boot. The first are needed because a
# device that restarts its counter without a new `boot` reuses those numbers first.
FIRST_DIGEST_COUNT = 32
LATEST_DIGEST_COUNT = 224
_MAX_DIGEST_BYTES = 4 * (FIRST_DIGEST_COUNT + LATEST_DIGEST_COUNT)

NEW, DUPLICATE, REUSED = range(3)


class Sequence(Struct, omit_defaults=True):
    """The encoded field names are the stored format."""

    next_seq: int = field(default=0, name="next")
    """One more than the highest seq received."""
    gaps: list[tuple[int, int]] = field(default_factory=list)
    """The ascending half-open ranges below `next_seq` that have not arrived."""
    first_seq: int = field(default=0, name="first")
    """No gap below this seq blocks the ack."""
    abandoned_count: int = field(default=0, name="abandoned")
    """The number of seqs in gaps that were abandoned to stay within `MAX_GAPS`."""
    digests: bytearray = field(default_factory=bytearray)
    is_reused: bool = field(default=False, name="reused")
    restored_seq: int | None = None
    """The value of `next_seq` in a backup that this state was restored from."""

    @property
    def acknowledged_seq(self) -> int:
        """The seq up to which every event is stored or permanently lost."""
        if not self.gaps:
            return max(self.next_seq, self.first_seq) - 1
        blocking_seqs = (low for low, high in self.gaps if high > self.first_seq)
        return max(next(blocking_seqs, self.next_seq), self.first_seq) - 1

    @property
    def missing_count(self) -> int:
        """The number of events that have not arrived although later ones have."""
        return self.abandoned_count + sum(high - low for low, high in self.gaps)

    def add_event(self, seq: int, digest: int) -> int:
        """Record `seq` with its content's 32-bit `digest`. Return NEW, DUPLICATE or REUSED."""
        start = _get_digest_position(seq)
        if seq >= self.next_seq:
            if seq > self.next_seq:
                self.gaps.append((self.next_seq, seq))
            self.next_seq = seq + 1
        else:
            has_digest = seq < FIRST_DIGEST_COUNT or seq >= self.next_seq - LATEST_DIGEST_COUNT
            if not self._fill_gap(seq):
                stored = int.from_bytes(self.digests[start : start + 4], "little")
                return self._classify_repeat(seq, digest, stored if has_digest else 0)
            if not has_digest:
                return NEW
        if len(self.digests) <= start:
            self.digests = self.digests.ljust(start + 4, b"\0")
        pack_into("<I", self.digests, start, digest)
        return NEW

    def append_events(self, count: int, latest_digests: list[int]) -> None:
        """Record the `count` seqs from `next_seq`, which is at least `FIRST_DIGEST_COUNT`.

        `latest_digests` are those of the last events, at most `LATEST_DIGEST_COUNT`.
        """
        self.next_seq += count
        start = _get_digest_position(self.next_seq - len(latest_digests))
        data = pack(f"<{len(latest_digests)}I", *latest_digests)
        head, wrapped = data[: _MAX_DIGEST_BYTES - start], data[_MAX_DIGEST_BYTES - start :]
        digests = self.digests = self.digests.ljust(start, b"\0")
        digests[start : start + len(head)] = head
        digests[4 * FIRST_DIGEST_COUNT : 4 * FIRST_DIGEST_COUNT + len(wrapped)] = wrapped

    def abandon_oldest_gap(self) -> tuple[int, int]:
        """Stop waiting for the oldest gap, and return its range."""
        low, high = self.gaps.pop(0)
        self.abandoned_count += high - low
        return low, high

    def _classify_repeat(self, seq: int, digest: int, stored_digest: int) -> int:
        if stored_digest != digest and (stored_digest or self.is_reused):
            self.is_reused = True
            return REUSED
        if self.restored_seq is not None and (self.restored_seq, seq) in self.gaps:
            # The device retransmits from here, so it has deleted the events in the gap, which
            # the engine acknowledged after the backup was taken.
            self.first_seq = max(self.first_seq, seq)
        return DUPLICATE

    def _fill_gap(self, seq: int) -> bool:
        index = bisect_right(self.gaps, seq, key=lambda gap: gap[0]) - 1
        if index < 0 or seq >= self.gaps[index][1]:
            return False
        low, high = self.gaps[index]
        remainders = ((low, seq), (seq + 1, high))
        self.gaps[index : index + 1] = [gap for gap in remainders if gap[0] < gap[1]]
        return True


def _get_digest_position(seq: int) -> int:
    return 4 * (seq if seq < FIRST_DIGEST_COUNT else FIRST_DIGEST_COUNT + seq % LATEST_DIGEST_COUNT)
