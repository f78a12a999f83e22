"""The two ways to run a device: in the caller's event loop, or on a background thread."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from armful.adapters.client.callbacks import EventLoopThread
from armful.adapters.client.controller import Controller, DecisionT
from armful.adapters.client.runtime import DeviceRuntime
from armful.engine.protocol.errors import ArmfulError

T = TypeVar("T")


class DeviceInterface(Generic[DecisionT]):
    """The status of a device. A subclass sets `_runtime` and `_controller`."""

    _runtime: DeviceRuntime[DecisionT]
    _controller: Controller[DecisionT]

    @property
    def online(self) -> bool:
        """Whether the engine is answering."""
        return self._runtime.online

    @property
    def decision(self) -> DecisionT | None:
        """The current decision, as the engine sent it."""
        return self._runtime.decision

    @property
    def shed(self) -> int:
        """The number of events that were ever dropped, usually because the spool was full."""
        return self._runtime.spool.dropped_count if self._runtime.was_opened else 0

    def _check_unopened(self) -> None:
        if self._runtime.was_opened:
            raise ArmfulError("A device opens only once. Create a new one, with the same spool.")

    def _check_open(self) -> None:
        if not self._runtime.is_open:
            self._runtime.raise_not_open()


class AsyncInterface(DeviceInterface[DecisionT]):
    """Each wait returns False if `timeout` seconds pass first."""

    async def __aenter__(self) -> Self:
        self._check_unopened()
        await self._runtime.open(self._controller)
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._runtime.is_open:
            await self._runtime.close()

    async def ready(self, timeout: float | None = None) -> bool:
        """Wait until there is something to serve with."""
        return await self._wait_for_model(self._runtime.is_ready, timeout)

    async def fresh(self, timeout: float | None = None) -> bool:
        """Wait until a decision with steps left is fully in effect, as it always is in replay."""
        return await self._wait_for_model(self._runtime.is_fresh, timeout)

    async def flush(self, timeout: float | None = None) -> bool:
        """Wait until the engine has stored every event so far."""
        self._check_open()
        return await self._runtime.flush(timeout)

    async def _wait_for_model(self, is_done: Callable[[], bool], timeout: float | None) -> bool:
        self._check_open()
        return is_done() or await self._runtime.wait_for_model(is_done, timeout)


class BlockingInterface(DeviceInterface[DecisionT]):
    """Each wait returns False if `timeout` seconds pass first."""

    def __enter__(self) -> Self:
        self._check_unopened()
        self._loop_thread = EventLoopThread("armful-device")
        try:
            self._run_coroutine(self._runtime.open(self._controller))
        except BaseException:
            self._loop_thread.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._runtime.is_open:
            try:
                self._run_coroutine(self._runtime.close())
            finally:
                self._loop_thread.stop()
                self._loop_thread.thread.join()

    def ready(self, timeout: float | None = None) -> bool:
        """Wait until there is something to serve with."""
        return self._wait_for_model(self._runtime.is_ready, timeout)

    def fresh(self, timeout: float | None = None) -> bool:
        """Wait until a decision with steps left is fully in effect, as it always is in replay."""
        return self._wait_for_model(self._runtime.is_fresh, timeout)

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until the engine has stored every event so far."""
        self._check_open()
        return self._wait(self._runtime.flush(timeout))

    def _wait_for_model(self, is_done: Callable[[], bool], timeout: float | None) -> bool:
        self._check_open()
        return is_done() or self._wait(self._runtime.wait_for_model(is_done, timeout))

    def _wait(self, coroutine: Coroutine[Any, Any, bool]) -> bool:
        with suppress(CancelledError):  # another thread has closed the device
            return self._run_coroutine(coroutine)
        return False

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop_thread.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C
