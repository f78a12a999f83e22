"""The store of a single machine: one SQLite file in the state directory."""

import shutil
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from armful.adapters.common.directories import lock_directory
from armful.adapters.sqlite import schema
from armful.adapters.sqlite.label_table import LabelTable
from armful.adapters.sqlite.log_table import LogTable, decode_entries
from armful.adapters.sqlite.metric_table import MetricTable
from armful.adapters.sqlite.schema import FORMAT as FORMAT
from armful.engine.core.buckets import Buckets, add_metrics
from armful.engine.ports import (
    BACKUP_DOCUMENT,
    Change,
    DeviceKey,
    Document,
    Entry,
    Label,
    LabelOutcome,
    MatchedLabel,
    OperatorCommand,
    StoredSession,
    StoreUnavailableError,
    Summary,
)
from armful.engine.protocol.errors import ArmfulError

DATABASE = "armful.db"

_MAX_DISK_RESERVE_BYTES = 256 << 20
_DISK_CHECK_INTERVAL_BYTES = 256 << 10
_COMPACTION_INTERVAL_SECONDS = 2.0
_HISTORY_BUFFER_BYTES = 16 << 20

_decode_summary = msgspec.msgpack.Decoder(Summary).decode
_decode_command = msgspec.msgpack.Decoder(OperatorCommand).decode


@cache
def _get_write_lock(path: Path) -> AbstractContextManager[object]:
    """Return the lock that orders this process's writers of the database `path`.

    SQLite's busy handler sleeps up to 100 ms between tries, so label intake could starve commits.
    """
    return threading.RLock()


class SqliteStore:
    """Implements `Store`. Each thread or process needs its own instance."""

    def __init__(self, directory: Path, *, serve: bool = False) -> None:
        """Open the state in `directory`. `serve` creates it if absent, and locks out engines."""
        self._path = directory / DATABASE
        self._lock = None
        self._write_lock = _get_write_lock(self._path.resolve())
        self._bytes_since_disk_check = 0
        self._last_compaction_time = 0.0
        if serve:
            self._lock = lock_directory(
                directory,
                f"Another engine is using {directory}. Stop it, or give this one its own --state.",
            )
        elif not self._path.is_file():
            raise ArmfulError(
                f"{directory} holds no Armful state. Give the --state of `armful serve`."
            )
        with self._translate_errors():
            self._connection = sqlite3.connect(self._path, isolation_level=None, timeout=10)
        self._log = LogTable(self._connection)
        self.labels = LabelTable(self._connection)
        self.metrics = MetricTable(self._connection)
        try:
            with self._translate_errors():
                self._prepare_database(serve)
        except ArmfulError:
            self.close()
            raise

    def _prepare_database(self, serve: bool) -> None:
        execute = self._connection.execute
        version = schema.read_format(self._connection, self._path, may_create=serve)
        execute("PRAGMA synchronous = FULL")
        execute("PRAGMA secure_delete = FAST")  # or pruning writes every freed page to the WAL
        execute(f"PRAGMA journal_size_limit = {8 << 20}")
        execute(f"PRAGMA cache_size = {-16 << 10}")
        if serve:
            execute("PRAGMA journal_mode = WAL")
            if version < FORMAT:
                schema.migrate_schema(self._connection, version)
        elif version < FORMAT:
            # An engine of the earlier release may be running, so only `serve` migrates the file.
            schema.create_temporary_tables(self._connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database and release the lock."""
        self._connection.close()
        if self._lock:
            self._lock.close()

    @property
    def client_id(self) -> str:
        """The engine's MQTT client id. It is stored, so the broker's queue survives a restart."""
        return str(self._query_value("SELECT client_id FROM engine"))

    def backup(self, directory: Path) -> None:
        """Write a consistent copy to `directory`, which is then a state directory."""
        target = directory / DATABASE
        if target.exists():
            raise ArmfulError(f"{directory} already holds a state. Choose a new directory.")
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial_path = target.with_suffix(".partial")
        partial_path.unlink(missing_ok=True)
        with (
            self._translate_errors(),
            closing(sqlite3.connect(partial_path, isolation_level=None)) as copy,
        ):
            self._connection.backup(copy)
            if (version := schema.read_format(copy, partial_path, may_create=False)) < FORMAT:
                schema.migrate_schema(copy, version)
            # With the same id, an engine on the copy would take the live engine's MQTT session.
            copy.execute("UPDATE engine SET client_id = ?", [schema.generate_client_id()])
            copy.execute(
                "REPLACE INTO documents (name, body) VALUES (?, ?)",
                (BACKUP_DOCUMENT, msgspec.json.encode(time.time())),
            )
        partial_path.rename(target)

    @contextmanager
    def open_transaction(self, *, write: bool = True) -> Iterator[sqlite3.Connection]:
        """Run a block in one transaction, for example to use `labels` or `metrics` directly."""
        with (
            self._write_lock if write else nullcontext(),
            self._translate_errors(),
            self._connection,
        ):
            self._connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield self._connection

    async def load(self, key: DeviceKey) -> StoredSession | None:
        with self.open_transaction(write=False):
            return self._log.load_session(key)

    async def commit(self, changes: Sequence[Change], done: Sequence[OperatorCommand] = ()) -> None:
        if self._bytes_since_disk_check > _DISK_CHECK_INTERVAL_BYTES:
            with suppress(StoreUnavailableError):
                await self.prune(0.0, 2**62)
        buckets_by_app: dict[str, Buckets] = {}
        with self.open_transaction() as connection:
            self._bytes_since_disk_check += self._log.append_changes(changes)
            for change in changes:
                app = change.summary.app
                if change.predictions:
                    self.labels.add_predictions(app, change.summary.device, change.predictions)
                if change.applied_labels:
                    self.labels.mark_applied(app, change.applied_labels)
                for start, metrics in change.metrics.items():
                    add_metrics(buckets_by_app.setdefault(app, {}).setdefault(start, {}), metrics)
            for app, buckets in buckets_by_app.items():
                self.metrics.add_buckets(app, buckets)
            for command in done:
                connection.execute("DELETE FROM orders WHERE id = ?", [command.id])

    async def count_devices(self) -> int:
        return int(self._query_value("SELECT count(*) FROM devices"))

    async def get_summary(self, key: DeviceKey) -> Summary | None:
        data = self._query_value("SELECT summary FROM devices WHERE app = ? AND device = ?", *key)
        return _decode_summary(data) if data else None

    async def list_summaries(
        self, after: DeviceKey | None, limit: int, app: str | None = None
    ) -> list[Summary]:
        after = after or ("", "")
        condition, values = "(app, device) > (?, ?)", after
        if app is not None:
            condition, values = "app = ? AND device > ?", (app, after[1])
        rows = self._query_rows(
            f"SELECT summary FROM devices WHERE {condition} ORDER BY app, device LIMIT ?",
            *values,
            limit,
        )
        return [_decode_summary(data) for (data,) in rows]

    async def iter_history(
        self, key: DeviceKey, tail_bytes: int | None = None
    ) -> AsyncIterator[Entry]:
        # Copied first, because an open read transaction stops the engine from reusing its WAL.
        with SpooledTemporaryFile(_HISTORY_BUFFER_BYTES) as buffer:
            with self._translate_errors():
                rows = self._log.iter_encoded_entries(key, tail_bytes)
                sizes = [buffer.write(data) for data in rows]
            buffer.seek(0)
            for size in sizes:
                for entry in decode_entries(buffer.read(size)):
                    yield entry

    async def prune(self, before: float, max_bytes: int) -> None:
        self._bytes_since_disk_check = 0
        with self._translate_errors():
            shortage = self._compute_disk_shortage()
            device_ids, end_position = self._log.find_prunable_rows(before, max_bytes, shortage)
        if device_ids:
            with self.open_transaction():
                for device_id in device_ids:
                    self._log.truncate_history(device_id, end_position)
            self._log.pruned_position = end_position

    async def submit_command(self, command: OperatorCommand) -> int:
        with self.open_transaction() as connection:
            body = msgspec.msgpack.encode(command)
            return connection.execute("INSERT INTO orders (body) VALUES (?)", [body]).lastrowid or 0

    async def list_commands(self) -> list[OperatorCommand]:
        rows = self._query_rows("SELECT id, body FROM orders ORDER BY id")
        return [replace(_decode_command(body), id=command_id) for command_id, body in rows]

    async def submit_labels(
        self, app: str, labels: Sequence[Label], now: float, expires_at: float
    ) -> list[LabelOutcome]:
        self._require_current_format()
        with self.open_transaction():
            return self.labels.submit_labels(app, labels, now, expires_at)

    async def list_matched_labels(self, limit: int) -> list[MatchedLabel]:
        with self._translate_errors():
            return self.labels.list_matched(limit)

    async def expire_predictions(self, now: float) -> None:
        is_compaction_due = abs(now - self._last_compaction_time) >= _COMPACTION_INTERVAL_SECONDS
        with self._translate_errors():
            if not (is_compaction_due or self.labels.has_expired_rows(now)):
                return
        with self.open_transaction():
            self.labels.expire(now)
            self.metrics.compact(now)
        self._last_compaction_time = now

    async def list_metrics(self, app: str, start: float, end: float, resolution: int) -> Buckets:
        with self.open_transaction(write=False):
            return self.metrics.list_buckets(app, start, end, resolution)

    async def get_document(self, name: str) -> Document | None:
        rows = self._query_rows("SELECT name, body, revision FROM documents WHERE name = ?", name)
        return Document(*rows[0]) if rows else None

    async def put_document(
        self, name: str, body: bytes | None, revision: int | None = None
    ) -> bool:
        self._require_current_format()
        with self.open_transaction() as connection:
            current = self._query_value("SELECT revision FROM documents WHERE name = ?", name)
            if revision not in (None, current or 0):
                return False
            connection.execute("DELETE FROM documents WHERE name = ?", [name])
            if body is not None:
                connection.execute("INSERT INTO documents (name, body) VALUES (?, ?)", (name, body))
        return True

    async def list_documents(self, prefix: str) -> list[Document]:
        rows = self._query_rows(
            "SELECT name, body, revision FROM documents WHERE name >= ? AND name < ? ORDER BY name",
            prefix,
            prefix + "\U0010ffff",
        )
        return [Document(*row) for row in rows]

    def _require_current_format(self) -> None:
        if self._query_value("SELECT count(*) FROM sqlite_temp_master"):
            raise ArmfulError(
                f"{self._path} is in an earlier format. Start `armful serve` once to upgrade it."
            )

    def _compute_disk_shortage(self) -> int:
        """Return how many bytes of history must go to keep a reserve of disk space."""
        page_size = self._query_value("PRAGMA page_size")
        free_bytes = shutil.disk_usage(self._path.parent).free
        total_bytes = free_bytes + page_size * self._query_value("PRAGMA page_count")
        free_bytes += page_size * self._query_value("PRAGMA freelist_count")
        return int(min(total_bytes * 2 // 3, _MAX_DISK_RESERVE_BYTES) - free_bytes)

    def _query_rows(self, query: str, *values: object) -> list[Any]:
        with self._translate_errors():
            return self._connection.execute(query, values).fetchall()

    def _query_value(self, query: str, *values: object) -> Any:
        rows = self._query_rows(query, *values)
        return rows[0][0] if rows else None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            raise StoreUnavailableError(f"{self._path}: {error}") from None
