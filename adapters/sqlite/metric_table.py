"""The tables of metric buckets. The caller manages transactions."""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import chain

import msgspec

from armful.engine.core.buckets import (
    BUCKET_TIERS,
    Buckets,
    Metrics,
    add_metrics,
    get_bucket_start,
    get_bucket_width,
    merge_buckets,
)

# A commit only appends an increment. `compact` adds the increments to the buckets later.
SCHEMA = """
CREATE TABLE metric_increments (id INTEGER PRIMARY KEY, app TEXT NOT NULL, buckets BLOB NOT NULL);
CREATE TABLE metric_buckets (
    width INTEGER NOT NULL, start INTEGER NOT NULL, app TEXT NOT NULL, metrics BLOB NOT NULL,
    UNIQUE (width, start, app));
"""
_COMPACTION_BATCH_SIZE = 5000

_encode = msgspec.msgpack.encode
_decode_buckets = msgspec.msgpack.Decoder(Buckets).decode
_decode_metrics = msgspec.msgpack.Decoder(Metrics).decode


class MetricTable:
    """Each app's additive time buckets."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def add_buckets(self, app: str, buckets: Buckets) -> None:
        """Add `buckets` to the stored ones of `app`."""
        self._connection.execute(
            "INSERT INTO metric_increments VALUES (NULL, ?, ?)", (app, _encode(buckets))
        )

    def list_buckets(self, app: str, start: float, end: float, resolution: int) -> Buckets:
        """Return the buckets that start in [start, end), merged to `resolution` seconds."""
        rows = self._connection.execute(
            "SELECT start, metrics FROM metric_buckets WHERE app = ? AND start >= ? AND start < ?",
            (app, start, end),
        )
        increments = self._connection.execute(
            "SELECT buckets FROM metric_increments WHERE app = ?", [app]
        )
        compacted = ((bucket_start, _decode_metrics(data)) for bucket_start, data in rows)
        recent = (
            bucket
            for (data,) in increments
            for bucket in _decode_buckets(data).items()
            if start <= bucket[0] < end
        )
        return merge_buckets(chain(compacted, recent), resolution)

    def iter_buckets(self) -> Iterator[tuple[str, Buckets]]:
        """Yield all stored data as arguments of `add_buckets`, for copying to another store."""
        for app, start, data in self._connection.execute(
            "SELECT app, start, metrics FROM metric_buckets"
        ):
            yield app, {start: _decode_metrics(data)}
        for app, data in self._connection.execute("SELECT app, buckets FROM metric_increments"):
            yield app, _decode_buckets(data)

    def compact(self, now: float) -> None:
        """Add a batch of increments to the buckets, and widen the buckets that have aged."""
        increments = self._connection.execute(
            "SELECT id, app, buckets FROM metric_increments ORDER BY id LIMIT ?",
            [_COMPACTION_BATCH_SIZE],
        ).fetchall()
        buckets = [
            (app, *bucket)
            for _, app, data in increments
            for bucket in _decode_buckets(data).items()
        ]
        if increments:
            self._connection.execute(
                "DELETE FROM metric_increments WHERE id <= ?", [increments[-1][0]]
            )
        for min_age, _ in BUCKET_TIERS:
            condition = "FROM metric_buckets WHERE width = ? AND start <= ?"
            values = (get_bucket_width(min_age - 1), now - min_age - 1)
            if rows := self._connection.execute(
                f"SELECT app, start, metrics {condition}", values
            ).fetchall():
                buckets += [(app, start, _decode_metrics(data)) for app, start, data in rows]
                self._connection.execute(f"DELETE {condition}", values)
        self._store_buckets(buckets, now)

    def _store_buckets(self, buckets: Iterable[tuple[str, int, Metrics]], now: float) -> None:
        merged: dict[tuple[int, int, str], Metrics] = {}
        for app, start, metrics in buckets:
            width = get_bucket_width(now - start)
            add_metrics(
                merged.setdefault((width, get_bucket_start(start, width), app), {}), metrics
            )
        for key, metrics in merged.items():
            if row := self._connection.execute(
                "SELECT metrics FROM metric_buckets WHERE width = ? AND start = ? AND app = ?", key
            ).fetchone():
                add_metrics(stored := _decode_metrics(row[0]), metrics)
                metrics = stored
            self._connection.execute(
                "REPLACE INTO metric_buckets VALUES (?, ?, ?, ?)", (*key, _encode(metrics))
            )
