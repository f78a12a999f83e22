"""Numba compilation that never delays a decision.

A kernel is plain Python that gives identical results when interpreted and when compiled. It
therefore uses scalar loops only: no array expressions, NumPy reductions or `**`. While Numba's
cache is empty, the kernels are interpreted, and a child process fills the cache.
"""

import asyncio
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path
from threading import Thread, get_ident
from time import monotonic, time
from typing import Any, Generic, ParamSpec, TypeVar, cast
from zlib import crc32

from numba import config, njit
from numba.core import event
from numba.extending import register_jitable

Parameters = ParamSpec("Parameters")
ResultT = TypeVar("ResultT")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# Loading from the cache takes several times as long, so a short job does not load at all.
MAX_INTERPRETED_SECONDS = 0.05
POLL_INTERVAL_SECONDS = 0.5
# A marker file that is older than this was left by a child process that was killed.
CHILD_TIMEOUT_SECONDS = 240.0

# Numba invalidates its cache only when an entry point's own file changes.
_SOURCE_DIGEST = crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
_CHILD_PROGRAM = f"""
import os, sys
getattr(os, "nice", int)(5)
marker_path, *sys.path[:] = sys.argv[1:]
try:
    import armful.plugins.auto.policy, {__name__}
    {__name__}.compiler.compile_kernels()
finally:
    os.remove(marker_path)
"""


def kernel(function: FunctionT) -> FunctionT:
    """Allow compiled code to call `function`."""
    # Reference counts on array arguments are slow, and only needed where NumPy creates an array.
    may_allocate = "np" in function.__code__.co_names
    return cast(FunctionT, register_jitable(error_model="numpy", _nrt=may_allocate)(function))


class EntryPoint(Generic[Parameters, ResultT]):
    """A kernel that Python calls, through `run`."""

    def __init__(self, function: Callable[Parameters, ResultT], signature: str) -> None:
        function.__qualname__ += f"_{_SOURCE_DIGEST:08x}"
        self.function, self.signature = function, signature
        self.run: Callable[Parameters, ResultT] = self._interpret

    def _interpret(self, *arguments: Parameters.args, **options: Parameters.kwargs) -> ResultT:
        start = monotonic()
        result = self.function(*arguments, **options)
        compiler.add_interpreted_time(monotonic() - start)
        return result


def entry_point(
    parameter_types: str,
) -> Callable[[Callable[Parameters, ResultT]], EntryPoint[Parameters, ResultT]]:
    """Return a decorator for a kernel whose parameters have the Numba `parameter_types`."""

    def register_entry_point(
        function: Callable[Parameters, ResultT],
    ) -> EntryPoint[Parameters, ResultT]:
        entry = EntryPoint(function, f"({parameter_types},)")
        compiler.entry_points.append(entry)
        return entry

    return register_entry_point


class _CacheMissError(Exception):
    pass


class _CacheOnlyListener(event.Listener):  # type: ignore[misc]
    """Aborts a compilation in the thread that created it, which leaves only loading."""

    def __init__(self) -> None:
        self._thread_id = get_ident()

    def on_start(self, compilation: Any) -> None:
        function = compilation.data["dispatcher"].py_func
        if get_ident() == self._thread_id and function.__module__.startswith(__package__):
            raise _CacheMissError

    def on_end(self, compilation: Any) -> None:
        pass


class Compiler:
    """Replaces the interpreted entry points with compiled ones, as soon as those are available."""

    def __init__(self) -> None:
        self.entry_points: list[EntryPoint[..., Any]] = []
        self._interpreted_seconds = self._next_poll_time = 0.0
        self._child: subprocess.Popen[bytes] | None = None

    def compile_kernels(self, use_cache: bool = True) -> None:
        """Load or compile every entry point in this thread."""
        for entry in self.entry_points:
            entry.run = njit(entry.signature, cache=use_cache, error_model="numpy")(entry.function)

    def add_interpreted_time(self, seconds: float) -> None:
        """Count one interpreted call, and load the compiled kernels if they are due and ready."""
        self._interpreted_seconds += seconds
        is_due = self._interpreted_seconds > MAX_INTERPRETED_SECONDS
        if is_due and not config.DISABLE_JIT and monotonic() >= self._next_poll_time:
            self._next_poll_time = inf
            if _is_in_event_loop():  # loading takes half a second, and devices are waiting
                Thread(target=self._poll_cache, name="armful-kernels").start()
            else:
                self._poll_cache()

    def _poll_cache(self) -> None:
        try:
            self._load_or_start_child()
            self._next_poll_time = monotonic() + POLL_INTERVAL_SECONDS
        except (OSError, RuntimeError):  # no directory is writable, or the child has failed
            Thread(target=self.compile_kernels, args=(False,), daemon=True).start()

    def _load_or_start_child(self) -> None:
        cache_directory = Path(njit(cache=True)(self.entry_points[0].function).stats.cache_path)
        marker_path = cache_directory / f"compiling-{_SOURCE_DIGEST:08x}"
        if self._child and self._child.poll() is None:
            return
        with suppress(FileNotFoundError):  # otherwise the child of another process is compiling
            if time() - marker_path.stat().st_mtime < CHILD_TIMEOUT_SECONDS and not self._child:
                return
        try:
            with event.install_listener("numba:compile", _CacheOnlyListener()):
                self.compile_kernels()
        except _CacheMissError:
            if self._child:
                raise RuntimeError("the child process did not fill the cache") from None
            marker_path.touch()
            # The child outlives a short job, so that the next job finds the cache filled.
            self._child = subprocess.Popen(
                [sys.executable, "-c", _CHILD_PROGRAM, marker_path, *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )


def _is_in_event_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


compiler = Compiler()
