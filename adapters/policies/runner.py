"""The `PolicyRunner` of a live engine: third-party code runs in worker processes.

Each app has one worker for its policy and one for its loss, so a call that hangs or exhausts
memory delays no other app. Workers hold no device state, and are simply restarted after a failure.
"""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import structlog

from armful.adapters.policies.circuit_breaker import CircuitBreaker
from armful.adapters.policies.lookup import is_built_in_policy
from armful.adapters.policies.source_snapshot import SourceSnapshot
from armful.adapters.policies.validation import ValidatedPolicy
from armful.adapters.policies.worker_calls import call_loss, call_policy, preload_plugin
from armful.adapters.policies.worker_process import (
    DEFAULT_LIMITS,
    WorkerError,
    WorkerLimits,
    WorkerProcess,
)
from armful.engine.ports import LossRequest, PolicyFailure, PolicyRequest, PolicyResult

log = structlog.get_logger()

RequestT = TypeVar("RequestT")
ResultT = TypeVar("ResultT")


class _WorkerKey(NamedTuple):
    app: str
    is_loss: bool
    name: str

    def __str__(self) -> str:
        return f"{'loss' if self.is_loss else 'policy'} {self.name!r} of app {self.app!r}"


class _PluginWorker:
    """Serializes the calls of one app's policy or loss, behind a circuit breaker."""

    def __init__(self, key: _WorkerKey, sources: SourceSnapshot, limits: WorkerLimits) -> None:
        self.key, self.sources, self.limits = key, sources, limits
        self.breaker = CircuitBreaker()
        self.process = WorkerProcess(limits.memory_mb)
        self._lock = asyncio.Lock()

    async def call(
        self, function: Callable[[RequestT], ResultT], request: RequestT
    ) -> ResultT | PolicyFailure:
        async with self._lock:
            if self.breaker.is_open:
                return PolicyFailure(self.describe_suspension())
            try:
                await self._start_process()
                result = await self.process.call(function, request, timeout=self.limits.timeout)
                if isinstance(result, PolicyFailure) and _is_memory_error(result):
                    await self.process.stop()  # the plugin may hold the memory in a module
                    raise WorkerError(f"exceeded policy_memory_mb = {self.limits.memory_mb}")
            except WorkerError as error:
                if self.process.is_closed:
                    return PolicyFailure("the engine stopped during the call")
                self.breaker.record_failure(str(error))
                log.error("a plugin's worker failed", plugin=str(self.key), reason=str(error))
                return PolicyFailure(f"the {'loss' if self.key.is_loss else 'policy'} {error}")
            self.breaker.record_success()
            return result

    async def preload(self) -> None:
        """Start the process, so that the first call does not wait for imports."""
        async with self._lock:
            try:
                await self._start_process()
            except WorkerError as error:
                self.breaker.record_failure(str(error))

    async def close_when_idle(self) -> None:
        """Close the process after the calls that are already queued."""
        async with self._lock:
            await self.process.close()

    def describe_suspension(self) -> str:
        return (
            f"{self.key} is suspended after {self.breaker.failure_count} consecutive failures. "
            f"The last call {self.breaker.last_error}"
        )

    async def _start_process(self) -> None:
        if not self.process.is_running:
            arguments = self.sources, self.key.is_loss, self.key.name
            await self.process.call(preload_plugin, *arguments, timeout=self.limits.load_timeout)


def _is_memory_error(failure: PolicyFailure) -> bool:
    return failure.message.partition(":")[0].endswith("MemoryError")


class SubprocessRunner:
    """Implements `PolicyRunner`. Use it as an async context manager, which stops its workers."""

    def __init__(self) -> None:
        self._limits = DEFAULT_LIMITS
        self._load_errors: dict[_WorkerKey, str] = {}
        self._workers: dict[_WorkerKey, _PluginWorker] = {}
        self._tasks: dict[asyncio.Task[None], _PluginWorker] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        workers = {*self._workers.values(), *self._tasks.values()}
        await asyncio.gather(*(worker.process.close() for worker in workers), *self._tasks)

    def configure(
        self, validated: Mapping[str, ValidatedPolicy], limits: WorkerLimits = DEFAULT_LIMITS
    ) -> None:
        """Use the `validated` code of each app, by name, from the next call on.

        This also closes every circuit breaker.
        """
        previous, self._workers, self._load_errors = self._workers, {}, {}
        self._limits = limits
        for app, code in validated.items():
            keys = [_WorkerKey(app, True, code.plugin_loss)] if code.plugin_loss else []
            if code.load_error:
                self._load_errors[_WorkerKey(app, False, code.policy)] = code.load_error
            elif self.is_isolated(code.policy):
                keys.append(_WorkerKey(app, False, code.policy))
            for key in keys:
                # Always a new process, since the plugin's data files may have changed too.
                worker = self._workers[key] = _PluginWorker(key, code.sources, limits)
                self._start_task(worker, worker.preload())
        for worker in previous.values():
            self._start_task(worker, worker.close_when_idle())

    def is_isolated(self, policy: str) -> bool:
        """Return whether the policy named `policy` is third-party code."""
        return not is_built_in_policy(policy)

    async def run(self, request: PolicyRequest) -> PolicyResult | PolicyFailure:
        """Run `request` in the worker of its app's policy."""
        key = _WorkerKey(request.app_name, False, request.app.policy)
        if load_error := self._load_errors.get(key):
            return PolicyFailure(load_error)
        return await self._get_worker(key).call(call_policy, request)

    async def compute_losses(self, request: LossRequest) -> list[float | str] | PolicyFailure:
        """Return each pair's loss or error message, from the worker of the app's loss."""
        key = _WorkerKey(request.app_name, True, request.loss)
        return await self._get_worker(key).call(call_loss, request)

    def list_problems(self) -> list[str]:
        """Describe each policy or loss whose circuit breaker has tripped. Thread-safe."""
        workers = list(self._workers.values())
        return [worker.describe_suspension() for worker in workers if worker.breaker.is_tripped]

    def _get_worker(self, key: _WorkerKey) -> _PluginWorker:
        # A device's stored config may name code that the current config does not.
        if key not in self._workers:
            self._workers[key] = _PluginWorker(key, {}, self._limits)
        return self._workers[key]

    def _start_task(self, worker: _PluginWorker, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks[task] = worker
        task.add_done_callback(self._tasks.pop)
