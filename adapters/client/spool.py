"""An append-only log of events on the device's disk, kept until the engine acknowledges them."""

import logging
import os
import re
import secrets
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from mmap import mmap
from pathlib import Path
from threading import RLock
from time import monotonic
from typing import Any, Protocol

import msgspec

from armful.adapters.common.directories import sync_path
from armful.engine.protocol.errors import ArmfulError
from armful.engine.protocol.messages import EventId

logger = logging.getLogger("armful.client")

MAX_EVENT_BYTES = 100_000
"""Managed brokers limit a message to 128 KB."""

_MAX_SEGMENT_BYTES = 1 << 20
_HIGH_RATE_BYTES_PER_SECOND = 1 << 20
_MIN_FREE_BYTES_TO_MAP = 256 << 20
_MADV_POPULATE_WRITE = 23
_SEGMENT_NAME = re.compile(r"\d{12}-[0-9a-f]{8}-\d+\.jsonl")


def _convert_array(value: Any) -> Any:
    """Convert a NumPy or PyTorch array or scalar to plain lists and numbers."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} has no JSON form")
    return value.tolist()


_encode = msgspec.json.Encoder(enc_hook=_convert_array).encode


class SpooledEvent(Protocol):
    """A struct that encodes as an event."""

    seq: int
    boot: Any

    @property
    def offset(self) -> int | None: ...


@dataclass(eq=False, slots=True)
class Segment:
    """A JSON Lines file of one boot's consecutive events."""

    path: Path
    boot: str
    first_seq: int
    size: int = 0
    synced_size: int = 0


class Spool:
    """Every instance has a new `boot`, so no (boot, seq) pair is ever reused.

    The caller of `append` holds `lock`. The other methods acquire it themselves.
    """

    def __init__(self, directory: Path, max_bytes: int, lock: RLock) -> None:
        self.boot = secrets.token_hex(4)
        self.last_seq = -1
        """The seq of the latest event that was written."""
        self.dropped_count = 0
        self._lock = lock
        self._directory, self._max_bytes = directory, max_bytes
        self._segment_bytes = min(_MAX_SEGMENT_BYTES, max_bytes // 8)
        paths = sorted(path for path in directory.iterdir() if _SEGMENT_NAME.fullmatch(path.name))
        self.segments = deque(map(self._recover_segment, paths))
        self._segment_number = int(paths[-1].name.split("-")[0]) if paths else 0
        self._file: FileIO | mmap | None = None
        self._segment_started_at = 0.0
        self._acknowledged_seqs: dict[str, int] = {}
        self._next_seq = 0

    def append(self, event: SpooledEvent) -> int:
        """Set the event's `boot` and `seq`, write it to the operating system, and return `seq`.

        If the spool or the disk is full, the oldest events are dropped and counted.
        """
        seq = event.seq = self._next_seq
        event.boot = self.boot
        line = _encode(event) + b"\n"
        if (size := len(line)) > MAX_EVENT_BYTES:
            raise ArmfulError(f"The event has {size:,} bytes; the limit is {MAX_EVENT_BYTES:,}.")
        self._next_seq = seq + 1
        while True:
            try:
                file = self._file
                if file is None or (segment := self.segments[-1]).size >= self._segment_bytes:
                    file, segment = self._start_segment(seq), self.segments[-1]
                if file.write(line) == size:
                    segment.size += size
                    self.last_seq = seq
                    return seq
                reason = "the disk is full"
            except OSError as error:
                reason = str(error)
            except BaseException:  # Ctrl-C: a segment must have no gap in its seqs
                self._close_file()
                raise
            self._close_file()
            if len(self.segments) <= 2:
                self.count_dropped(1, reason)
                return seq
            self._drop_oldest_segment(reason)

    def get_oldest_segment(self) -> Segment | None:
        with self._lock:
            return self.segments[0] if self.segments else None

    def read_lines(self, segment: Segment, position: int, max_bytes: int) -> bytes:
        """Return whole lines from byte `position`: at most `max_bytes`, but at least one line.

        The result is empty if the file has been deleted or truncated.
        """
        size = min(max_bytes, segment.size - position)
        with suppress(OSError), segment.path.open("rb") as file:
            file.seek(position)
            lines = file.read(size)
            if b"\n" not in lines:
                lines += file.readline()
            return lines[: lines.rfind(b"\n") + 1]
        return b""

    def get_acknowledged_seq(self, boot: str) -> int:
        return self._acknowledged_seqs.get(boot, -1)

    def acknowledge(self, boot: str, seq: int) -> None:
        self._acknowledged_seqs[boot] = max(seq, self.get_acknowledged_seq(boot))

    def is_delivered(self, seq: int) -> bool:
        """Whether the engine has stored all earlier boots' events, and this boot's up to `seq`."""
        with self._lock:
            if not self.segments:
                return True
            oldest = self.segments[0]
            return oldest.boot == self.boot and (
                oldest.first_seq > seq or self.get_acknowledged_seq(self.boot) >= seq
            )

    def delete_if_acknowledged(self, segment: Segment, acknowledged_bytes: int) -> bool:
        """Delete the oldest segment if it is closed and acknowledged. Return whether it is gone."""
        with self._lock:
            if not self.segments or self.segments[0] is not segment:
                return True
            if acknowledged_bytes < segment.size or (self._file and len(self.segments) == 1):
                return False
            _delete_segment(self.segments.popleft())
            return True

    def drop_unreadable(self, segment: Segment) -> None:
        """Drop the oldest segment, which another program has deleted or truncated."""
        with self._lock:
            if len(self.segments) == 1:
                self._close_file()
            if self.segments and self.segments[0] is segment:
                self._drop_oldest_segment(f"{segment.path} is unreadable")

    def count_dropped(self, event_count: int, reason: str) -> None:
        with self._lock:
            before, self.dropped_count = self.dropped_count, self.dropped_count + event_count
        if self.dropped_count.bit_length() > before.bit_length():  # once per doubling
            logger.warning("%s, so %d events are lost so far", reason, self.dropped_count)

    @property
    def needs_sync(self) -> bool:
        with self._lock:
            return bool(self.segments) and self.segments[-1].synced_size < self.segments[-1].size

    def sync(self) -> None:
        """Make the events written so far survive a power cut. Blocks, without holding `lock`."""
        with self._lock:
            pending = [(each, each.size) for each in self.segments if each.synced_size < each.size]
        for segment, size in pending:
            sync_path(segment.path)
            segment.synced_size = size
        sync_path(self._directory)

    def close(self) -> None:
        with self._lock:
            self._close_file()
            if self.is_delivered(self.last_seq):
                while self.segments:
                    _delete_segment(self.segments.pop())
        self.sync()

    def _start_segment(self, seq: int) -> FileIO | mmap:
        elapsed, self._segment_started_at = monotonic() - self._segment_started_at, monotonic()
        is_high_rate = self._file and self._segment_bytes > elapsed * _HIGH_RATE_BYTES_PER_SECOND
        self._close_file()
        while sum(each.size for each in self.segments) + self._segment_bytes > self._max_bytes:
            self._drop_oldest_segment("the spool is full")
        self._segment_number += 1
        path = self._directory / f"{self._segment_number:012}-{self.boot}-{seq}.jsonl"
        file = self._file = path.open("w+b", buffering=0)
        self.segments.append(Segment(path, self.boot, seq))
        if is_high_rate and self._segment_bytes == _MAX_SEGMENT_BYTES:
            self._file = _map_file(file, _MAX_SEGMENT_BYTES + MAX_EVENT_BYTES)
        return self._file

    def _close_file(self) -> None:
        if file := self._file:
            self._file = None
            with suppress(OSError):
                file.close()
                os.truncate(self.segments[-1].path, self.segments[-1].size)
            if not self.segments[-1].size:
                _delete_segment(self.segments.pop())

    def _drop_oldest_segment(self, reason: str) -> None:
        segment = self.segments.popleft()
        end = segment.first_seq + self.read_lines(segment, 0, segment.size).count(b"\n")
        if end == segment.first_seq and segment.size and segment.boot == self.boot:
            end = self.segments[0].first_seq if self.segments else self.last_seq + 1
        start = max(segment.first_seq, self.get_acknowledged_seq(segment.boot) + 1)
        _delete_segment(segment)
        self.count_dropped(max(end - start, 0), reason)

    def _recover_segment(self, path: Path) -> Segment:
        """Accept a segment up to its first damaged line, which a power cut can leave."""
        _, boot, first_seq = path.stem.split("-")
        segment = Segment(path, boot, int(first_seq))
        decode = msgspec.json.Decoder(EventId).decode
        with path.open("rb") as lines:
            with suppress(msgspec.DecodeError, UnicodeError):
                for seq, line in enumerate(lines, segment.first_seq):
                    if not line.endswith(b"\n") or decode(line).seq != seq:
                        break
                    segment.size += len(line)
            self.count_dropped(sum(1 for _ in lines), f"{path} is damaged")
        return segment


def _map_file(file: FileIO, size: int) -> FileIO | mmap:
    """Return a shared mapping of `size` preallocated bytes that replaces `file`, or else `file`.

    A write to the mapping survives the process as `write` does, and needs no system call. But a
    disk error then raises SIGBUS, so it is only for thousands of events a second on a free disk.
    """
    if not hasattr(os, "posix_fallocate"):
        return file
    try:
        disk = os.fstatvfs(file.fileno())
        if disk.f_bavail * disk.f_frsize < _MIN_FREE_BYTES_TO_MAP:
            return file
        os.posix_fallocate(file.fileno(), 0, size)
        mapping = mmap(file.fileno(), size)
    except OSError:
        return file
    with suppress(OSError):  # it needs Linux 5.14
        mapping.madvise(_MADV_POPULATE_WRITE, 0, _MAX_SEGMENT_BYTES)
    file.close()
    return mapping


def _delete_segment(segment: Segment) -> None:
    with suppress(OSError):  # on a read-only disk it is sent again, and deduplicated
        segment.path.unlink()
