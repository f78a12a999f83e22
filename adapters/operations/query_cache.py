"""A cache that bounds the share of time that repeated queries take from the engine's process."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

MAX_AGE_SECONDS = 60.0
_MIN_CACHED_DURATION_SECONDS = 0.025
_BACKGROUND_DURATION_SECONDS = 0.5
_AGE_PER_DURATION = 50
_MAX_ENTRY_COUNT = 64


class _Entry(NamedTuple):
    value: Any
    computed_at: float
    duration: float


class QueryCache:
    """Reuses a result for 50 times as long as it took. Fast queries are always recomputed."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._tasks: dict[Hashable, asyncio.Task[Any]] = {}

    async def get(self, key: Hashable, compute: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `compute` for `key`, at most `MAX_AGE_SECONDS` old."""
        entry = self._entries.get(key)
        value: T
        if entry and (age := time.monotonic() - entry.computed_at) < MAX_AGE_SECONDS:
            value = entry.value
            if age < min(entry.duration * _AGE_PER_DURATION, MAX_AGE_SECONDS / 2):
                return value
            if entry.duration > _BACKGROUND_DURATION_SECONDS:
                self._start_task(key, compute)
                return value
        value = await asyncio.shield(self._start_task(key, compute))
        return value

    def clear(self) -> None:
        """Drop all results, also those of queries that are still running."""
        self._entries, self._tasks = {}, {}

    def _start_task(self, key: Hashable, compute: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        entries, tasks = self._entries, self._tasks

        async def refresh() -> T:
            started_at = time.monotonic()
            try:
                value = await compute()
            finally:
                del tasks[key]
                entries.pop(key, None)
            if (duration := time.monotonic() - started_at) > _MIN_CACHED_DURATION_SECONDS:
                entries[key] = _Entry(value, time.monotonic(), duration)
                if len(entries) > _MAX_ENTRY_COUNT:
                    del entries[next(iter(entries))]
            return value

        if key not in tasks:
            tasks[key] = asyncio.create_task(refresh())
            # A failed background refresh drops the entry, so the next caller gets the error.
            tasks[key].add_done_callback(lambda task: task.cancelled() or task.exception())
        return tasks[key]
