"""Running user callbacks and blocking calls so that they cannot stall or stop the event loop."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import copy_context
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


class CallbackExitError(Exception):
    """A callback raised `SystemExit` or another exception that would stop an event loop."""


class EventLoopThread:
    """An event loop that runs on a daemon thread until `stop` is called."""

    def __init__(self, name: str) -> None:
        # paho needs a selector, which is not the default loop on every platform.
        self.loop = asyncio.SelectorEventLoop()
        self.thread = Thread(target=self._run, name=name, daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)

    def _run(self) -> None:
        self.loop.run_forever()
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        self.loop.close()


class CallbackRunner:
    """Runs plain callbacks on daemon threads, and async callbacks on one event loop.

    With `isolate_async`, that loop has its own thread. Otherwise it is the running loop.
    """

    def __init__(self, isolate_async: bool) -> None:
        self._isolate_async = isolate_async
        self._loop_thread: EventLoopThread | None = None

    async def call(self, callback: Callable[..., Any], *arguments: Any) -> Any:
        """Return the callback's result. Only subclasses of `Exception` propagate from it."""
        if inspect.iscoroutinefunction(callback):
            result = callback(*arguments)
        else:
            result = await run_in_thread(callback, *arguments)
        if not inspect.isawaitable(result):
            return result
        if not self._isolate_async:
            return await _await_contained(result)
        self._loop_thread = self._loop_thread or EventLoopThread("armful-callbacks")
        future = asyncio.run_coroutine_threadsafe(_await_contained(result), self._loop_thread.loop)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        if self._loop_thread:
            self._loop_thread.stop()


async def run_in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Like `asyncio.to_thread`, but a call that never returns does not block process exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(_contain_error(error))

    Thread(target=copy_context().run, args=(run,), name="armful-worker", daemon=True).start()
    return await asyncio.wrap_future(future)


async def _await_contained(awaitable: Awaitable[T]) -> T:
    try:
        return await awaitable
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise _contain_error(error)  # noqa: B904


def _contain_error(error: BaseException) -> Exception:
    # A future cannot hold StopIteration.
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    contained = CallbackExitError(f"{type(error).__name__}: {error}")
    contained.__cause__ = error
    return contained
