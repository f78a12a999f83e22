"""Runs the demo: a broker, an engine and the cameras, while an operator adds two models."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from armful.adapters.common.broker import Broker
from armful.adapters.demo.cameras import APP, DEFAULT_ARM, CameraFleet
from armful.adapters.demo.images import CONTEXTS, load_digits, simulate_photos
from armful.adapters.demo.models import train_models
from armful.adapters.mqtt.bus import MqttBus
from armful.adapters.mqtt.embedded_broker import run_embedded_broker
from armful.adapters.operations.records import ArmsReport, SavingsReport
from armful.adapters.operations.service import FleetService
from armful.adapters.operations.state_location import StateLocation
from armful.adapters.server.supervisor import Supervisor
from armful.adapters.sqlite.store import SqliteStore

INITIAL_ARMS = (DEFAULT_ARM, "night", "rain")
SWITCH_COST = 0.5
FRAMES_PER_SECOND = 25
"""For each camera. A machine that cannot keep up serves fewer, and takes no longer."""

_TICK_SECONDS = 0.1
_MAX_LATE_FRAME_COUNT = 12


class Release(NamedTuple):
    """A model that the operator adds once `progress`, from 0 to 1, of the run has passed."""

    progress: float
    arm: str
    description: str


RELEASES = (
    Release(0.2, "general-v2", "a better model"),
    Release(0.45, "pruned", "a damaged model"),
)


class Demo:
    """A running demo. SIGINT and SIGTERM set `stopping`. `url` is the dashboard's, if any."""

    def __init__(
        self, service: FleetService, fleet: CameraFleet, stopping: asyncio.Event, url: str | None
    ) -> None:
        self._service, self._fleet, self._stopping, self._url = service, fleet, stopping, url

    async def create_sign_in_link(self) -> str:
        """Return a link that signs in to the dashboard as an admin."""
        created = await self._service.create_token("demo", "admin")
        return f"{self._url}/sign-in#token={created.token}"

    async def run_releases(self, seconds: float, on_release: Callable[[Release], None]) -> None:
        """Serve for `seconds`, and add each of RELEASES on the way."""
        started_at, arms = time.monotonic(), list(INITIAL_ARMS)
        for release in RELEASES:
            await self.serve_frames(started_at + release.progress * seconds)
            if self._stopping.is_set():
                return
            arms.append(release.arm)
            await self._service.apply_config(_format_config(arms).encode())
            on_release(release)
        await self.serve_frames(started_at + seconds)

    async def serve_frames(self, deadline: float) -> None:
        """Serve photos and submit labels until `deadline` on the monotonic clock, or a signal."""
        next_frame_at = time.monotonic()
        while (now := time.monotonic()) < deadline and not self._stopping.is_set():
            # The engine shares this event loop, so frames can be late. The oldest are skipped.
            next_frame_at = max(next_frame_at, now - _MAX_LATE_FRAME_COUNT / FRAMES_PER_SECOND)
            while next_frame_at <= now:
                self._fleet.serve_frame()
                next_frame_at += 1 / FRAMES_PER_SECOND
            if labels := self._fleet.take_due_labels():
                await self._service.submit_labels(APP, labels)
            await asyncio.sleep(_TICK_SECONDS)

    async def get_reports(self) -> tuple[ArmsReport, SavingsReport]:
        """Return what `armful arms` and `armful savings` would report now."""
        return await self._service.get_arms(APP), await self._service.get_savings(APP)


@asynccontextmanager
async def open_demo(directory: Path, http_port: int | None = None) -> AsyncIterator[Demo]:
    """Run everything on loopback, with its files in `directory`. An `http_port` of 0 is any."""
    rng = np.random.default_rng(0)
    training_digits, serving_digits = load_digits(rng)
    photos = {context: simulate_photos(serving_digits, context, 4, rng) for context in CONTEXTS}
    fleet = CameraFleet(train_models(training_digits, rng), photos, directory / "spools")
    config_path, location = directory / "armful.toml", StateLocation(directory / "state")
    config_path.write_text(_format_config(INITIAL_ARMS))
    supervisor = Supervisor(config_path)
    async with AsyncExitStack() as stack:
        store = stack.enter_context(SqliteStore(directory / "state", serve=True))
        await stack.enter_async_context(
            supervisor.start_services(store, state_directory=location.directory)
        )
        url = (
            None if http_port is None else _serve_dashboard(http_port, location, supervisor, stack)
        )
        broker_url = await stack.enter_async_context(run_embedded_broker(0, store.client_id))
        await stack.enter_async_context(_run_engine(supervisor, store, broker_url))
        await fleet.connect(broker_url, stack)
        operator_store = await stack.enter_async_context(location.open_store())
        yield Demo(FleetService(operator_store, location, "demo"), fleet, supervisor.stopping, url)


@asynccontextmanager
async def _run_engine(supervisor: Supervisor, store: SqliteStore, url: str) -> AsyncIterator[None]:
    bus, finished = MqttBus(Broker(url), store.client_id), asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(supervisor.serve(bus, store, finished))
        await bus.ready.wait()
        yield
        finished.set()


def _serve_dashboard(
    port: int, location: StateLocation, supervisor: Supervisor, stack: AsyncExitStack
) -> str:
    # Imported late, because the web framework takes 0.5 s to import.
    from prometheus_client import CollectorRegistry

    from armful.adapters.dashboard.extension import add_dashboard
    from armful.adapters.http.server import serve_http

    arguments = port, location, supervisor.health.get_health, CollectorRegistry()
    return stack.enter_context(serve_http(*arguments, extensions=[add_dashboard]))


def _format_config(arms: Sequence[str]) -> str:
    # The timeout and the history limit bound the disk use of a demo that keeps running.
    return f"""
[apps.{APP}]
arms = {json.dumps(list(arms))}
default_arm = "{DEFAULT_ARM}"
capacity = 3
switch_cost = {SWITCH_COST}
loss = "zero_one"
label_timeout = 60

[service]
history_megabytes = 100
"""
