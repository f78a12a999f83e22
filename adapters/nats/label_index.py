"""A process's replica of the label join, built by applying the journal to a temporary database.

It is a function of the journal alone, so every replica gives a label the same outcome.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

import msgspec
from msgspec import Struct

from armful.adapters.nats.routing import get_partition
from armful.adapters.sqlite import label_table
from armful.adapters.sqlite.label_table import IS_MATCHED, LabelTable, Row, decode_label
from armful.engine.core.compression import decompress_bytes
from armful.engine.ports import (
    Label,
    LabelOutcome,
    MatchedLabel,
    PendingPrediction,
    StoreUnavailableError,
)

T = TypeVar("T")

_SCHEMA = f"""
{label_table.SCHEMA}
CREATE INDEX matched_by_partition ON predictions (get_partition(app, device), app, expires_at)
    WHERE {IS_MATCHED};
CREATE TABLE entries (
    sequence INTEGER PRIMARY KEY, first_sequence INTEGER NOT NULL, expires_at REAL NOT NULL);
"""
_MATCHED_IN_PARTITION = (
    "FROM predictions INDEXED BY matched_by_partition"
    f" WHERE {IS_MATCHED} AND get_partition(app, device) = ?"
)


class DeviceUpdate(Struct, array_like=True, gc=False):
    app: str
    device: str
    predictions: Sequence[PendingPrediction]
    applied_labels: Sequence[str]


class UpdateEntry(Struct, array_like=True, tag="update"):
    """What device commits did. Applying it twice has no further effect."""

    updates: list[DeviceUpdate]


class LabelEntry(Struct, array_like=True, tag="labels"):
    """One call of `Store.submit_labels`."""

    request_id: bytes
    app: str
    labels: Sequence[Label]
    now: float
    expires_at: float


class ExpiryEntry(Struct, array_like=True, tag="expiry"):
    """Expires rows at the same journal position in every replica."""

    now: float


class ImportEntry(Struct, array_like=True, tag="import"):
    """Rows of a single machine's label table, written by `armful migrate`."""

    rows: list[Row]


JournalEntry = UpdateEntry | LabelEntry | ExpiryEntry | ImportEntry
_decode_entry = msgspec.msgpack.Decoder(JournalEntry).decode


class EncodedEntry(Struct):
    sequence: int
    data: bytes
    first_sequence: int
    """The sequence number of its first chunk, if it has chunks."""


class LabelIndex:
    """Any event loop can call it. The database is on disk, and is used from one private thread."""

    def __init__(self, partition_count: int) -> None:
        self._partition_count = partition_count
        self._executor = ThreadPoolExecutor(1, "label-index")
        self.cursor = 0
        """The sequence number up to which the journal has been applied."""
        self.outcomes: dict[bytes, list[LabelOutcome] | None] = {}
        """By request id. A submitter adds its id with None, and `apply` fills in the value."""

    async def apply(self, entries: Sequence[EncodedEntry], cursor: int) -> None:
        """Apply `entries`, which are all those up to `cursor`. Earlier ones are skipped."""

        def apply_entries() -> None:
            outcomes: dict[bytes, list[LabelOutcome]] = {}
            with self._database as database:
                for entry in entries:
                    if entry.sequence > self.cursor:
                        expires_at = self._apply_entry(
                            _decode_entry(decompress_bytes(entry.data)), outcomes
                        )
                        row = (entry.sequence, entry.first_sequence, expires_at)
                        database.execute("INSERT INTO entries VALUES (?, ?, ?)", row)
            self.cursor = max(self.cursor, cursor)
            for request_id, values in outcomes.items():
                if self.outcomes.get(request_id, ()) is None:  # a retried write appears twice
                    self.outcomes[request_id] = values

        await self._run(apply_entries)

    async def list_matched(
        self, limit: int, partitions: Sequence[int], applied: Sequence[DeviceUpdate]
    ) -> list[MatchedLabel]:
        """Return up to `limit` matched labels of each app in `partitions`, oldest first.

        `applied` holds this process's commits, which may not have come through the journal yet.
        """

        def list_labels() -> list[MatchedLabel]:
            with self._database:
                for update in applied:
                    self._table.mark_applied(update.app, update.applied_labels)
            by_app: dict[str, list[MatchedLabel]] = {}
            for partition in partitions:
                for label in self._iter_matched(partition, limit):
                    by_app.setdefault(label.app, []).append(label)
            return [label for labels in by_app.values() for label in labels[:limit]]

        return await self._run(list_labels)

    async def has_expired_rows(self, now: float) -> bool:
        return await self._run(lambda: self._table.has_expired_rows(now))

    async def pop_obsolete_entries(self, now: float) -> int:
        """Drop the oldest entries that affect no row at `now`. Return the first one to keep."""

        def pop_entries() -> int:
            with self._database as database:
                [(end,)] = database.execute(
                    "SELECT coalesce((SELECT min(sequence) FROM entries WHERE expires_at > ?),"
                    " (SELECT max(sequence) + 1 FROM entries), 0)",
                    [now - label_table.EXPIRED_RETENTION_SECONDS],
                )
                if not database.execute("DELETE FROM entries WHERE sequence < ?", [end]).rowcount:
                    return 0
                rows = database.execute("SELECT first_sequence FROM entries LIMIT 1000")
                return int(min([end, *(first_sequence for (first_sequence,) in rows)]))

        return await self._run(pop_entries)

    async def export_rows(self, write_page: Callable[[list[Row]], None]) -> None:
        """Call `write_page`, on the caller's thread, with each page of the label table."""
        pages = await self._run(lambda: self._table.iter_rows())
        while page := await self._run(lambda: next(pages, None)):
            write_page(page)

    def _iter_matched(self, partition: int, limit: int) -> Iterator[MatchedLabel]:
        execute, app = self._database.execute, ""
        while row := execute(
            f"SELECT app {_MATCHED_IN_PARTITION} AND app > ? ORDER BY app LIMIT 1", (partition, app)
        ).fetchone():
            app = row[0]
            for device, record, prediction_id, label in execute(
                f"SELECT device, record, id, label {_MATCHED_IN_PARTITION} AND app = ?"
                " ORDER BY expires_at LIMIT ?",
                (partition, app, limit),
            ):
                yield MatchedLabel(app, device, record, decode_label(prediction_id, label))

    def _apply_entry(self, entry: JournalEntry, outcomes: dict[bytes, list[LabelOutcome]]) -> float:
        """Apply `entry`, and return the latest expiry time in it."""
        table = self._table
        match entry:
            case UpdateEntry(updates):
                for update in updates:
                    table.add_predictions(update.app, update.device, update.predictions)
                    table.mark_applied(update.app, update.applied_labels)
                return max((p.expires_at for each in updates for p in each.predictions), default=0)
            case LabelEntry(request_id, app, labels, now, expires_at):
                outcomes.setdefault(request_id, table.submit_labels(app, labels, now, expires_at))
                return expires_at
            case ExpiryEntry(now):
                while table.has_expired_rows(now):
                    table.expire(now)
                return now
            case ImportEntry(rows):
                table.insert_rows(rows)
                return max(row[2] for row in rows)

    @cached_property
    def _database(self) -> sqlite3.Connection:
        # SQLite puts a database without a name in its temporary directory, and deletes it at exit.
        database = sqlite3.connect("")
        database.create_function(
            "get_partition",
            2,
            lambda app, device: get_partition((app, device), self._partition_count),
            deterministic=True,
        )
        database.executescript(_SCHEMA)
        return database

    @property
    def _table(self) -> LabelTable:
        return LabelTable(self._database)

    async def _run(self, function: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, function)
        except sqlite3.DatabaseError as error:
            raise StoreUnavailableError(
                f"The label index cannot use its temporary file: {error}. Set $SQLITE_TMPDIR to a "
                "writable directory with free space."
            ) from None
