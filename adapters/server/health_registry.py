"""Collection of an engine process's problems, for the log, `status` and /health."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import structlog

from armful.adapters.common.health import HEALTH_DOCUMENT, Health, remove_health, write_health
from armful.engine.ports import Store, StoreUnavailableError

log = structlog.get_logger()

STALL_SECONDS = 5.0
"""The event loop counts as stalled after this long without an iteration."""
_REPORT_SECONDS = 1.0

HealthCheck = Callable[[], list[str]]
"""Returns a description of each current problem. It is called from several threads."""


class HealthRegistry:
    """Combines the problems that components set or report through checks. Thread-safe."""

    def __init__(self) -> None:
        self._problems: dict[str, str] = {}
        self._checks: list[HealthCheck] = []
        self._refused_config = ""
        self._loop_time = time.monotonic()

    @property
    def is_loop_stalled(self) -> bool:
        """Whether `run` has been blocked for more than `STALL_SECONDS`."""
        return time.monotonic() - self._loop_time > STALL_SECONDS

    def set_problem(self, source: str, message: str) -> None:
        """Replace the problem of `source`. An empty `message` clears it."""
        self._problems[source] = message

    def set_refused_config(self, reason: str) -> None:
        """Record why a reload was refused. An empty `reason` clears it."""
        self._refused_config = reason

    @contextmanager
    def register_check(self, check: HealthCheck) -> Iterator[None]:
        """Include the results of `check` until the block ends."""
        self._checks.append(check)
        try:
            yield
        finally:
            self._checks.remove(check)

    def get_health(self) -> Health:
        """Return the current health."""
        problems = list(filter(None, list(self._problems.values())))
        for check in list(self._checks):
            problems += check()
        if self.is_loop_stalled and not problems:
            problems.append("the engine is not responding")
        return Health(time.time(), list(dict.fromkeys(problems)), self._refused_config, os.getpid())

    async def run(self, store: Store | None) -> None:
        """Show that the event loop runs, and write each change of health to `store`."""
        stored = None
        while True:
            self._loop_time = time.monotonic()
            await asyncio.sleep(_REPORT_SECONDS)
            self._loop_time = time.monotonic()
            health = self.get_health()
            if store and (current := (health.problems, health.refused_config)) != stored:
                with suppress(StoreUnavailableError):
                    await store.put_document(HEALTH_DOCUMENT, msgspec.json.encode(health))
                    stored = current

    @contextmanager
    def run_watchdog(self, state_directory: Path | None) -> Iterator[None]:
        """Log changes and update the health file from a thread, which can observe a stall."""
        stopped = threading.Event()

        def report(previous: list[str]) -> list[str]:
            health = self.get_health()
            for problem in health.problems:
                if problem not in previous:
                    log.warning("unhealthy", problem=problem)
            if previous and not health.problems:
                log.info("healthy")
            if state_directory:
                write_health(state_directory, health)
            return health.problems

        def report_periodically(problems: list[str]) -> None:
            while not stopped.wait(_REPORT_SECONDS):
                problems = report(problems)

        self._loop_time = time.monotonic()
        thread = threading.Thread(target=report_periodically, args=[report([])], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()
            if state_directory:
                remove_health(state_directory)
