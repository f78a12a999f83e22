"""The change log: who changed what, and when."""

import time
from dataclasses import dataclass, field

from armful.adapters.operations.documents import JsonDocument
from armful.adapters.operations.records import ChangeRecord
from armful.engine.ports import Store

_PAGE_RECORD_COUNT = 100
_MAX_DESCRIPTION_LENGTH = 1000


@dataclass
class _Page:
    """The document `changes` is the newest page. Full pages move to `changes/INDEX`."""

    index: int = 0
    records: list[ChangeRecord] = field(default_factory=list)


async def append_change(
    store: Store, actor: str, action: str, description: str, app: str | None = None
) -> None:
    """Record that `actor`, a token's name or a local user, performed `action` just now."""
    head = JsonDocument(store, "changes", _Page)
    async for stored in head.read_until_written():
        page = stored or _Page()
        if len(page.records) == _PAGE_RECORD_COUNT:
            # A full page never changes, so it is harmless if another writer archived it first.
            await JsonDocument(store, f"changes/{page.index}", _Page).write(page)
            page = _Page(page.index + 1)
        change_id = page.index * _PAGE_RECORD_COUNT + len(page.records) + 1
        text = description[:_MAX_DESCRIPTION_LENGTH]
        page.records.append(ChangeRecord(change_id, time.time(), actor, action, app, text))
        if await head.write(page):
            return


async def list_changes(store: Store, limit: int, before: int | None = None) -> list[ChangeRecord]:
    """Return the newest `limit` changes whose id is less than `before`, newest first."""
    head = await JsonDocument(store, "changes", _Page).read() or _Page()
    index = head.index if before is None else min(head.index, (before - 2) // _PAGE_RECORD_COUNT)
    records: list[ChangeRecord] = []
    while index >= 0 and len(records) < limit:
        page: _Page | None = head
        if index < head.index:
            page = await JsonDocument(store, f"changes/{index}", _Page).read()
        older = page.records[::-1] if page else []
        records += [record for record in older if before is None or record.id < before]
        index -= 1
    return records[:limit]
