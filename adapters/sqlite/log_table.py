"""The tables of summaries, snapshots and log entries. The caller manages transactions."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing

import msgspec

from armful.engine.ports import Change, DeviceKey, Entry, StoredSession

_ROW_OVERHEAD_BYTES = 64
_PRUNE_BATCH_SIZE = 5000  # so that lowering a limit does not stall the engine
_DEVICE_ROW = "FROM devices WHERE app = ? AND device = ?"

_encode = msgspec.msgpack.encode
decode_entries = msgspec.msgpack.Decoder(list[Entry]).decode


class LogTable:
    """Each device's summary, latest snapshot and history."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.pruned_position = 0
        """Rows up to this position have been pruned by this process."""

    def append_changes(self, changes: Sequence[Change]) -> int:
        """Store `changes`, and return the number of bytes added to the log."""
        position = start_position = self._get_end_position()
        summaries, rows, snapshots = [], [], []
        for change in changes:
            summary, entries, first = change.summary, _encode(change.entries), change.entries[0]
            app, device = summary.app, summary.device
            position += len(entries) + _ROW_OVERHEAD_BYTES
            summaries.append((app, device, _encode(summary)))
            rows.append(
                (position, first.timestamp, first.kind == "checkpoint", entries, app, device)
            )
            if change.snapshot is not None:
                snapshots.append((position, change.snapshot, app, device))
        executemany = self._connection.executemany
        executemany(
            "INSERT INTO devices (app, device, summary) VALUES (?, ?, ?)"
            " ON CONFLICT (app, device) DO UPDATE SET summary = excluded.summary",
            summaries,
        )
        executemany(f"INSERT INTO log SELECT ?, id, ?, ?, ? {_DEVICE_ROW}", rows)
        if snapshots:
            executemany(f"REPLACE INTO snapshots SELECT id, ?, ? {_DEVICE_ROW}", snapshots)
        return position - start_position

    def load_session(self, key: DeviceKey) -> StoredSession | None:
        """Return the device's snapshot and the entries after it."""
        row = self._connection.execute(
            "SELECT device, position, snapshot FROM snapshots"
            f" WHERE device = (SELECT id {_DEVICE_ROW})",
            key,
        ).fetchone()
        if row is None:
            return None
        rows = self._connection.execute(
            "SELECT entries FROM log WHERE device = ? AND position > ? ORDER BY position", row[:2]
        )
        return StoredSession(row[2], [entry for (data,) in rows for entry in decode_entries(data)])

    def iter_encoded_entries(self, key: DeviceKey, tail_bytes: int | None) -> Iterator[bytes]:
        """Yield the device's log rows for `decode_entries`: all, or the last `tail_bytes`."""
        query = (
            f"SELECT entries FROM log WHERE device = (SELECT id {_DEVICE_ROW}) ORDER BY position"
        )
        if tail_bytes is None:
            yield from (data for (data,) in self._connection.execute(query, key))
            return
        tail = []
        with closing(self._connection.execute(f"{query} DESC", key)) as cursor:
            while tail_bytes > 0 and (row := cursor.fetchone()):
                tail.append(row[0])
                tail_bytes -= len(row[0])
        yield from reversed(tail)

    def find_prunable_rows(
        self, before: float, max_bytes: int, min_freed_bytes: int
    ) -> tuple[set[int], int]:
        """Return the devices that have rows to prune, and the position of the last such row."""
        oldest_position = self._get_end_position() - max_bytes
        device_ids, end_position = set(), self.pruned_position
        with closing(self._connection.cursor()) as cursor:
            for position, device_id, timestamp, size in cursor.execute(
                "SELECT position, device, at, length(entries) FROM log WHERE position > ? LIMIT ?",
                (self.pruned_position, _PRUNE_BATCH_SIZE),
            ):
                if timestamp >= before and position > oldest_position and min_freed_bytes <= 0:
                    break
                device_ids.add(device_id)
                end_position = position
                min_freed_bytes -= size + _ROW_OVERHEAD_BYTES
        return device_ids, end_position

    def truncate_history(self, device_id: int, end_position: int) -> None:
        """Start the device's log at its first checkpoint after `end_position`, or its snapshot."""
        execute = self._connection.execute
        row = execute(
            "SELECT position FROM log WHERE device = ? AND position > ? AND checkpoint"
            " ORDER BY position LIMIT 1",
            (device_id, end_position),
        ).fetchone()
        if row is None:
            row = position, timestamp, snapshot = execute(
                "SELECT position, at, snapshot FROM snapshots JOIN log USING (device, position)"
                " WHERE device = ?",
                [device_id],
            ).fetchone()
            execute(
                "UPDATE log SET checkpoint = 1, entries = ? WHERE position = ?",
                (_encode([Entry(timestamp, "checkpoint", snapshot)]), position),
            )
        execute("DELETE FROM log WHERE device = ? AND position < ?", (device_id, row[0]))

    def _get_end_position(self) -> int:
        [(position,)] = self._connection.execute("SELECT max(position) FROM log")
        return int(position or 0)
