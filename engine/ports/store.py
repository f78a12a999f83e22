"""The port through which the engine and the operator's tools reach durable state."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from armful.engine.core.buckets import Buckets
from armful.engine.ports.labels import Label, LabelOutcome, MatchedLabel
from armful.engine.ports.records import (
    Change,
    DeviceKey,
    Document,
    Entry,
    OperatorCommand,
    StoredSession,
    Summary,
)
from armful.engine.protocol.errors import ArmfulError

BACKUP_DOCUMENT = "backup-time"
"""The document that marks a backup. Its body is the time of the backup, as JSON."""

_SUMMARY_PAGE_SIZE = 2000


class StoreUnavailableError(ArmfulError):
    """The store is temporarily unusable, for example on a full disk. The call may be retried."""


class Store(Protocol):
    """Durable state. All times are seconds since the Unix epoch."""

    async def load(self, key: DeviceKey) -> StoredSession | None:
        """Return the device's stored session, or None if the device is unknown."""

    async def commit(self, changes: Sequence[Change], done: Sequence[OperatorCommand] = ()) -> None:
        """Store `changes` durably, each atomically with the removal of its commands in `done`."""

    async def count_devices(self) -> int:
        """Return the number of stored devices."""

    async def get_summary(self, key: DeviceKey) -> Summary | None:
        """Return the device's summary as last committed, or None if the device is unknown."""

    async def list_summaries(
        self, after: DeviceKey | None, limit: int, app: str | None = None
    ) -> list[Summary]:
        """Return up to `limit` summaries that follow `after` in a stable order, of `app` or all."""

    def iter_history(self, key: DeviceKey, tail_bytes: int | None = None) -> AsyncIterator[Entry]:
        """Yield the retained part of the device's log, which starts with a checkpoint.

        With `tail_bytes`, the store may skip all but about that many bytes at the end.
        """

    async def prune(self, before: float, max_bytes: int) -> None:
        """Delete history older than `before` or beyond `max_bytes`, cutting only at checkpoints."""

    async def submit_command(self, command: OperatorCommand, /) -> int:
        """Queue `command` durably, and return its id."""

    async def list_commands(self) -> list[OperatorCommand]:
        """Return the commands that are not yet applied, oldest first."""

    async def submit_labels(
        self, app: str, labels: Sequence[Label], now: float, expires_at: float
    ) -> list[LabelOutcome]:
        """Store `labels` durably, and return an outcome for each.

        A label whose prediction has not arrived is kept until `expires_at`.
        """

    async def list_matched_labels(self, limit: int) -> list[MatchedLabel]:
        """Return up to `limit` labels per app that no commit has listed in `applied_labels`."""

    async def expire_predictions(self, now: float) -> None:
        """Delete a bounded number of expired predictions and labels, and coarsen old buckets."""

    async def list_metrics(self, app: str, start: float, end: float, resolution: int) -> Buckets:
        """Return the buckets that start in [start, end), merged to `resolution` seconds."""

    async def get_document(self, name: str) -> Document | None:
        """Return the document `name`, or None."""

    async def put_document(
        self, name: str, body: bytes | None, revision: int | None = None
    ) -> bool:
        """Write the document `name` durably, or delete it if `body` is None.

        If `revision` is given, do so only if it is the current revision, 0 meaning absent.
        Return whether the document was written.
        """

    async def list_documents(self, prefix: str) -> list[Document]:
        """Return the documents whose names start with `prefix`, ordered by name."""


async def iter_summaries(store: Store, app: str | None = None) -> AsyncIterator[Summary]:
    """Yield the summary of every device, or of every device of `app`."""
    after = None
    arguments = () if app is None else (app,)
    while page := await store.list_summaries(after, _SUMMARY_PAGE_SIZE, *arguments):
        for summary in page:
            yield summary
        after = (page[-1].app, page[-1].device)
        await asyncio.sleep(0)  # a store call may never suspend, and a fleet may be large
