"""Composition of an engine process: config, plugin workers, health, metrics and signals."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import structlog

from armful.adapters.config.file import Config
from armful.adapters.config.validation import StoredApps, scan_apps
from armful.adapters.policies.lookup import find_policy
from armful.adapters.policies.observers import load_observers
from armful.adapters.policies.runner import SubprocessRunner
from armful.adapters.server.config_reloader import (
    ConfigReloader,
    ValidatedPolicies,
)
from armful.adapters.server.device_quota import DeviceQuota
from armful.adapters.server.health_registry import HealthRegistry
from armful.adapters.server.http_listeners import HttpOptions, run_http_listeners
from armful.adapters.server.metrics import EngineMetrics
from armful.adapters.server.observers import ObserverThread
from armful.engine.ports import Bus, FleetExchange, Store
from armful.engine.ports.observer import Committed
from armful.engine.runtime.engine import Engine

log = structlog.get_logger()

_DRAIN_TIMEOUT_SECONDS = 5.0
_QUOTA_UPDATE_SECONDS = 0.2


class SupervisedBus(Bus, Protocol):
    async def drain(self) -> None:
        """Wait until the broker has received every published message."""

    def get_problems(self) -> list[str]:
        """Describe the current failures. Other threads call this."""


class Supervisor:
    """Runs the engines of one process: a single one, or one per cluster partition.

    `get_name_error` returns why the broker cannot carry an app's name, or "".
    """

    def __init__(
        self, config_path: Path, *, get_name_error: Callable[[str], str] = lambda name: ""
    ) -> None:
        self.stopping = asyncio.Event()
        """Set by SIGTERM and SIGINT."""
        self.health = HealthRegistry()
        self.quota = DeviceQuota()
        self._reloader = ConfigReloader(
            config_path, get_name_error, self._on_config_change, self.health.set_refused_config
        )
        self._runner = SubprocessRunner()
        self._engines: list[Engine] = []
        self._observers: list[ObserverThread] = []
        self._metrics: EngineMetrics | None = None

    @property
    def config(self) -> Config:
        """The config in effect."""
        return self._reloader.config

    @property
    def device_count(self) -> int:
        """The number of devices that this process serves."""
        return sum(engine.sessions.device_count for engine in list(self._engines))

    @asynccontextmanager
    async def start_services(
        self,
        store: Store,
        *,
        state_directory: Path | None = None,
        http: HttpOptions | None = None,
        stored_apps: StoredApps | None = None,
    ) -> AsyncIterator[None]:
        """Validate the config against `store`, and run the shared services until the block ends.

        Health is published in `state_directory` and `store` if that directory is given.
        `stored_apps` replaces a scan of all devices.
        """
        async with AsyncExitStack() as stack:
            stack.enter_context(_handle_signal("SIGHUP", self._reloader.request_reload))
            await stack.enter_async_context(self._runner)
            await self._reloader.start(store, stored_apps or partial(scan_apps, store))
            for observe in await load_observers(self.config.service.worker_limits):
                self._observers.append(observer := ObserverThread(observe))
                stack.callback(observer.close)
            if http:
                metrics = self._create_metrics()
                listeners = run_http_listeners(
                    http, self.config.service, self.health.get_health, metrics.registry
                )
                self._metrics = metrics if stack.enter_context(listeners) else None
            stack.enter_context(self.health.register_check(self._runner.list_problems))
            stack.enter_context(self.health.run_watchdog(state_directory))
            for name in ("SIGTERM", "SIGINT"):
                stack.enter_context(_handle_signal(name, self.stopping.set))
            services = {
                "config reloader": self._reloader.run(),
                "health reporter": self.health.run(store if state_directory else None),
                "device quota": self._update_quota_periodically(),
            }
            for name, coroutine in services.items():
                await stack.enter_async_context(self._run_service(name, coroutine))
            yield

    async def serve(
        self,
        bus: SupervisedBus,
        store: Store,
        until: asyncio.Event,
        exchange: FleetExchange | None = None,
    ) -> None:
        """Run an engine until the event `until` is set, then commit and answer its backlog."""
        engine = Engine(
            bus,
            store,
            time.time,
            find_policy,
            self._on_commit,
            runner=self._runner,
            exchange=exchange,
            retain_events=bool(self._observers),
        )
        engine.configure(self.config.apps, self.config.service)
        self._engines.append(engine)
        tasks = [
            asyncio.create_task(each) for each in (engine.run(), bus.run(engine), until.wait())
        ]
        try:
            with self.health.register_check(partial(self._get_engine_problems, engine, bus)):
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
                engine.stop()
                await tasks[0]
                with suppress(TimeoutError):
                    await asyncio.wait_for(bus.drain(), _DRAIN_TIMEOUT_SECONDS)
        finally:
            self._engines.remove(engine)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _get_engine_problems(self, engine: Engine, bus: SupervisedBus) -> list[str]:
        problems = bus.get_problems()
        if self.health.is_loop_stalled and (call := engine.sessions.active_policy_call):
            (app, device), policy = call
            problems.append(f"policy {policy!r} hangs on device {device!r} of app {app!r}")
        if engine.store_error:
            problems.append(f"nothing can be stored: {engine.store_error}")
        return problems

    def _create_metrics(self) -> EngineMetrics:
        metrics = EngineMetrics()
        metrics.add_gauge("devices", "Devices that this process serves.", lambda: self.device_count)
        metrics.add_gauge(
            "backlog_bytes",
            "Bytes received and not yet committed.",
            lambda: sum(engine.backlog.size for engine in list(self._engines)),
        )
        metrics.add_gauge(
            "observer_misses",
            "Commits dropped because an observer was too slow.",
            lambda: sum(observer.dropped_count for observer in self._observers),
        )
        metrics.add_gauge(
            "healthy", "1 if /health returns 200.", lambda: not self.health.get_health().problems
        )
        return metrics

    def _on_config_change(self, config: Config, policies: ValidatedPolicies) -> None:
        self._runner.configure(policies, config.service.worker_limits)
        for engine in self._engines:
            engine.configure(config.apps, config.service)

    def _on_commit(self, group: list[Committed]) -> None:
        if self._metrics:
            self._metrics.record_commit(group)
        for observer in self._observers:
            for committed in group:
                observer.submit(committed)

    async def _update_quota_periodically(self) -> None:
        while True:
            await asyncio.sleep(_QUOTA_UPDATE_SECONDS)
            self.quota.update_limits(self._engines, self.config.service.max_devices)

    @asynccontextmanager
    async def _run_service(
        self, name: str, coroutine: Coroutine[Any, Any, None]
    ) -> AsyncIterator[None]:
        """Run a background task. If it fails, devices are still served and /health reports it."""

        def report_failure(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                log.error("a background task failed", task=name, exc_info=task.exception())
                self.health.set_problem(name, f"the {name} failed; see the log, and restart")

        task = asyncio.create_task(coroutine)
        task.add_done_callback(report_failure)
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])


@contextmanager
def _handle_signal(name: str, callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` on the event loop at each signal `name`, if this platform has it."""
    if (number := getattr(signal, name, None)) is None:
        yield
        return
    loop = asyncio.get_running_loop()
    previous = signal.signal(number, lambda *_: loop.call_soon_threadsafe(callback))
    try:
        yield
    finally:
        signal.signal(number, previous)
