"""The table that joins cloud labels to predictions. The caller manages transactions."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec

from armful.engine.core.losses import normalize_value
from armful.engine.ports import Label, LabelOutcome, MatchedLabel, PendingPrediction

# The state of a row follows from which of its columns are set:
#   device  record  label
#   yes     yes     no     a prediction that waits for its label
#   no      no      yes    a label that waits for its prediction
#   yes     yes     yes    matched, and not yet applied to the session
#   yes     no      yes    applied; the label is kept to detect duplicates and conflicts
#   yes     no      no     expired; kept so that a late label is reported as such
IS_MATCHED = "record IS NOT NULL AND label IS NOT NULL"
SCHEMA = f"""
CREATE TABLE predictions (
    app TEXT NOT NULL, id TEXT NOT NULL, expires_at REAL NOT NULL,
    device TEXT, record BLOB, label BLOB, PRIMARY KEY (app, id)) WITHOUT ROWID;
CREATE INDEX predictions_by_expiry ON predictions (expires_at);
CREATE INDEX matched_predictions ON predictions (app, expires_at) WHERE {IS_MATCHED};
"""
EXPIRED_RETENTION_SECONDS = 7 * 86400.0

_EXPIRY_BATCH_SIZE = 5000
_ROWS_PER_STATEMENT = 500

Row = tuple[str, str, float, str | None, bytes | None, bytes | None]

_encode = msgspec.msgpack.Encoder(order="deterministic").encode
_decode = msgspec.msgpack.decode


class LabelTable:
    """Pending predictions and their labels. Every write is idempotent."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def add_predictions(
        self, app: str, device: str, predictions: Iterable[PendingPrediction]
    ) -> None:
        """Store one device's `predictions`. An id that already has a prediction is ignored."""
        self._connection.executemany(
            "INSERT INTO predictions VALUES (?, ?, ?, ?, ?, NULL)"
            " ON CONFLICT (app, id) DO UPDATE SET"
            " expires_at = excluded.expires_at, device = excluded.device, record = excluded.record"
            " WHERE record IS NULL AND (device IS NULL OR label IS NULL)",
            [(app, p.prediction_id, p.expires_at, device, p.record) for p in predictions],
        )

    def submit_labels(
        self, app: str, labels: Sequence[Label], now: float, expires_at: float
    ) -> list[LabelOutcome]:
        """Store `labels`, and return their outcomes. Unmatched ones are kept to `expires_at`."""
        rows = self._load_rows(app, [label.prediction_id for label in labels])
        outcomes: list[LabelOutcome] = []
        new_rows = []
        for label in labels:
            prediction_id, encoded = label.prediction_id, _encode_label(label)
            row = rows.get(prediction_id)
            if row is None:
                outcomes.append("pending")
            elif row[3] is not None:
                outcomes.append("duplicate" if _is_same_label(row[3], encoded) else "conflict")
                continue
            elif row[2] and row[1] > now:
                outcomes.append("accepted")
            else:
                outcomes.append("expired")
                continue
            rows[prediction_id] = (prediction_id, expires_at, False, encoded)
            new_rows.append((prediction_id, encoded))
        for batch in _split_rows(sorted(new_rows)):
            self._connection.execute(
                "INSERT INTO predictions (app, expires_at, id, label)"
                f" SELECT ?, ?, * FROM (VALUES (?, ?){', (?, ?)' * (len(batch) - 1)}) WHERE true"
                " ON CONFLICT (app, id) DO UPDATE SET label = excluded.label",
                (app, expires_at, *chain.from_iterable(batch)),
            )
        return outcomes

    def list_matched(self, limit: int) -> list[MatchedLabel]:
        """Return up to `limit` matched labels of each app, oldest prediction first."""
        matched: list[MatchedLabel] = []
        source = f"FROM predictions INDEXED BY matched_predictions WHERE {IS_MATCHED}"
        app = ""
        while row := self._connection.execute(
            f"SELECT app {source} AND app > ? ORDER BY app LIMIT 1", [app]
        ).fetchone():
            app = row[0]
            matched += [
                MatchedLabel(app, device, record, decode_label(prediction_id, label))
                for prediction_id, device, record, label in self._connection.execute(
                    f"SELECT id, device, record, label {source} AND app = ?"
                    " ORDER BY expires_at LIMIT ?",
                    (app, limit),
                )
            ]
        return matched

    def mark_applied(self, app: str, prediction_ids: Sequence[str]) -> None:
        """Record that the sessions have consumed the labels of `prediction_ids`."""
        for batch in _split_rows(prediction_ids):
            self._connection.execute(
                "UPDATE predictions SET record = NULL"
                f" WHERE app = ? AND id IN (?{',?' * (len(batch) - 1)})",
                (app, *batch),
            )

    def has_expired_rows(self, now: float) -> bool:
        """Return whether `expire` has work to do. This takes no write lock."""
        return bool(self._list_expired_rows(now, 1))

    def expire(self, now: float) -> None:
        """Expire a batch of rows. A matched label never expires before it is applied."""
        rows = self._list_expired_rows(now, _EXPIRY_BATCH_SIZE)
        self._connection.executemany(
            "DELETE FROM predictions WHERE app = ? AND id = ?",
            [(app, prediction_id) for app, prediction_id, is_live in rows if not is_live],
        )
        self._connection.executemany(
            "UPDATE predictions SET record = NULL, label = NULL, expires_at = expires_at + ?"
            " WHERE app = ? AND id = ?",
            [
                (EXPIRED_RETENTION_SECONDS, app, prediction_id)
                for app, prediction_id, is_live in rows
                if is_live
            ],
        )

    def iter_rows(self, page_size: int = 1000) -> Iterator[list[Row]]:
        """Yield every row, in pages, for copying to another store."""
        after = ("", "")
        while page := self._connection.execute(
            "SELECT * FROM predictions WHERE (app, id) > (?, ?) ORDER BY app, id LIMIT ?",
            (*after, page_size),
        ).fetchall():
            yield page
            after = page[-1][:2]

    def insert_rows(self, rows: Iterable[Row]) -> None:
        """Store rows that `iter_rows` yielded."""
        self._connection.executemany("REPLACE INTO predictions VALUES (?, ?, ?, ?, ?, ?)", rows)

    def _list_expired_rows(self, now: float, limit: int) -> list[tuple[str, str, bool]]:
        return self._connection.execute(
            "SELECT app, id, device IS NOT NULL AND coalesce(record, label) IS NOT NULL"
            f" FROM predictions WHERE expires_at <= ? AND NOT ({IS_MATCHED}) LIMIT ?",
            (now, limit),
        ).fetchall()

    def _load_rows(self, app: str, prediction_ids: list[str]) -> dict[str, tuple[Any, ...]]:
        rows = {}
        for batch in _split_rows(prediction_ids):
            for row in self._connection.execute(
                "SELECT id, expires_at, record IS NOT NULL, label FROM predictions"
                f" WHERE app = ? AND id IN (?{',?' * (len(batch) - 1)})",
                (app, *batch),
            ):
                rows[row[0]] = row
        return rows


def _split_rows(rows: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Yield the rows of each statement. `executemany` would compete for the GIL at every row."""
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        yield rows[start : start + _ROWS_PER_STATEMENT]


def _encode_label(label: Label) -> bytes:
    if label.label is msgspec.UNSET:
        return _encode((label.losses, label.loss))
    return _encode((label.label,))


def decode_label(prediction_id: str, data: bytes) -> Label:
    """Return the label whose `label` column is `data`."""
    values = _decode(data)
    if len(values) == 1:
        return Label(prediction_id, values[0])
    return Label(prediction_id, losses=values[0], loss=values[1])


def _is_same_label(first: bytes, second: bytes) -> bool:
    """Compare by value, because a label may be sent once as JSON and again from a CSV file."""
    if first == second:
        return True
    first_values, second_values = _decode(first), _decode(second)
    try:
        return [*map(normalize_value, first_values)] == [*map(normalize_value, second_values)]
    except ValueError:
        return bool(first_values == second_values)
