"""Retrying of store calls. While a call fails, the engine acknowledges nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import structlog

from armful.engine.ports import StoreUnavailableError

log = structlog.get_logger()

T = TypeVar("T")

_MIN_DELAY_SECONDS = 0.1
_MAX_DELAY_SECONDS = 2.0


class StoreRetry:
    """Retries with exponential back-off, and keeps the current error for health checks."""

    def __init__(self, recover: Callable[[], Awaitable[None]]) -> None:
        """`recover` runs before each retry, to free disk space."""
        self._recover = recover
        self.error = ""
        self.is_stopping = False
        """If true, a failure is raised instead of retried."""

    async def call(self, function: Callable[[], Awaitable[T]]) -> T:
        """Call `function` until it does not raise `StoreUnavailableError`."""
        delay = _MIN_DELAY_SECONDS
        while True:
            try:
                result = await function()
            except StoreUnavailableError as error:
                if self.is_stopping:
                    raise
                if not self.error:
                    log.error("the store fails, so nothing is acknowledged", error=str(error))
                self.error = str(error)
                await asyncio.sleep(delay)
                await self._recover()
                delay = min(2 * delay, _MAX_DELAY_SECONDS)
            else:
                if self.error:
                    log.info("the store works again")
                    self.error = ""
                return result
