"""Delivery of commits to observer plugins, on threads, so that the engine never waits."""

import queue
import threading
from collections.abc import Callable

import structlog

from armful.engine.ports.observer import Committed

log = structlog.get_logger()

MAX_QUEUED_ITEMS = 100_000
"""The events and decisions that can be queued for one observer. Further commits are dropped."""


class ObserverThread:
    """Calls `observe` with each submitted commit, on a dedicated thread."""

    def __init__(self, observe: Callable[[Committed], object]) -> None:
        self._observe = observe
        self._name = getattr(observe, "__qualname__", repr(observe))
        self._queue: queue.SimpleQueue[Committed | None] = queue.SimpleQueue()
        self._submitted_count = self._processed_count = 0  # each has a single writer thread
        self.dropped_count = 0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, committed: Committed) -> None:
        """Queue `committed`, or drop it if the queue is full."""
        if not (item_count := _count_items(committed)):
            return
        if self._submitted_count - self._processed_count < MAX_QUEUED_ITEMS:
            self._submitted_count += item_count
            self._queue.put(committed)
            return
        self.dropped_count += 1
        if self.dropped_count.bit_count() == 1:  # exponentially less often
            log.warning("an observer is too slow", observer=self._name, missed=self.dropped_count)

    def close(self, timeout: float = 5.0) -> None:
        """Wait up to `timeout` seconds for the queued commits to be processed."""
        self._queue.put(None)
        self._thread.join(timeout)

    def _run(self) -> None:
        while committed := self._queue.get():
            try:
                self._observe(committed)
            except (Exception, SystemExit):
                log.exception("an observer failed", observer=self._name)
            self._processed_count += _count_items(committed)


def _count_items(committed: Committed) -> int:
    return len(committed.events) + len(committed.decisions)
