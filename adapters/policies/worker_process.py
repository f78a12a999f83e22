"""A child process that executes plugin code under a timeout and a memory limit."""

import asyncio
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

from armful.adapters.policies import worker_main
from armful.adapters.policies.tracebacks import find_dump_location
from armful.adapters.policies.worker_main import HEADER, encode_message

ResultT = TypeVar("ResultT")

# The worker enforces the timeout itself. This margin covers its start-up, and a stopped process.
_KILL_MARGIN_SECONDS = 10.0
_EXIT_TIMEOUT_SECONDS = 1.0
_LOAD_TIMEOUT_FACTOR = 3


class WorkerLimits(NamedTuple):
    """The limits on third-party code."""

    timeout: float = 10.0
    """Seconds for one call."""
    memory_mb: int = 2048
    """MiB of heap for one worker process."""

    @property
    def load_timeout(self) -> float:
        """Seconds for importing a plugin, which may import large libraries."""
        return max(_LOAD_TIMEOUT_FACTOR * self.timeout, _KILL_MARGIN_SECONDS)


DEFAULT_LIMITS = WorkerLimits()


class WorkerError(Exception):
    """The worker process timed out, exited or could not start. The message has no subject."""


class WorkerProcess:
    """Executes one call at a time. The process starts at the first call after each exit."""

    def __init__(self, memory_mb: int) -> None:
        self._memory_mb = memory_mb
        self._process: asyncio.subprocess.Process | None = None
        self.is_closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.close()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def call(
        self, function: Callable[..., ResultT], *arguments: Any, timeout: float
    ) -> ResultT:
        """Return `function(*arguments)` from the worker, within `timeout` seconds.

        `function` must be importable and must not raise. `WorkerError` and cancellation both
        leave the process stopped.
        """
        message = encode_message((function, arguments, timeout))
        try:
            async with asyncio.timeout(timeout + _KILL_MARGIN_SECONDS):
                result: ResultT = await self._exchange(message, timeout)
                return result
        except BaseException as error:
            await self.stop()
            if isinstance(error, TimeoutError):
                raise WorkerError(f"timed out after {timeout:g} s") from None
            raise

    async def close(self) -> None:
        """Stop the process, and make the current call and all later ones fail."""
        self.is_closed = True
        await self.stop()

    async def stop(self) -> None:
        """Kill the process and those that it started."""
        process, self._process = self._process, None
        if process is None:
            return
        assert process.stdin
        process.stdin.close()
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT_SECONDS)

    async def _exchange(self, message: bytes, timeout: float) -> Any:
        if not (self.is_running or self.is_closed):
            self._process = await self._spawn()
        if self.is_closed:
            raise WorkerError("has no worker process")
        process = self._process
        assert process and process.stdin and process.stdout
        process.stdin.write(message)
        output = b""
        with suppress(asyncio.IncompleteReadError):
            output = await process.stdout.readexactly(HEADER.size)
            if output[0] == 0:
                return pickle.loads(await process.stdout.readexactly(*HEADER.unpack(output)))
        stack_dump = output + await process.stdout.read()
        location = find_dump_location(stack_dump)
        if stack_dump.startswith(b"Timeout"):
            raise WorkerError(f"timed out after {timeout:g} s{location}")
        raise WorkerError(describe_exit(await process.wait()) + location)

    async def _spawn(self) -> asyncio.subprocess.Process:
        # BLAS libraries allocate a buffer per thread, which would count against the memory limit.
        environment = {"OMP_NUM_THREADS": "1", **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            return await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", worker_main.__file__, str(self._memory_mb)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise WorkerError(f"could not get a worker process: {error}") from None


def describe_exit(return_code: int) -> str:
    """Describe a worker's exit, from a `return_code` that is negative for a signal."""
    if return_code >= 0:
        return f"ended its worker process with exit status {return_code}"
    if return_code == -signal.SIGKILL:
        return "was killed by SIGKILL, probably because the system ran out of memory"
    return f"crashed its worker process: {signal.strsignal(-return_code)}"
