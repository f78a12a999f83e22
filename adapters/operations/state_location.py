"""Where an engine's state is stored: a directory on one machine, or a NATS cluster."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from armful.adapters.common.health import read_health, read_last_health
from armful.adapters.operations.records import EngineStatus
from armful.adapters.sqlite.store import SqliteStore
from armful.engine.ports import Store

if TYPE_CHECKING:
    from armful.adapters.nats.cluster import Cluster
    from armful.adapters.nats.store import ClusterStore


def connect_to_cluster(
    urls: str, *, create: bool = False
) -> AbstractAsyncContextManager["Cluster"]:
    """Connect to the NATS nodes `urls`. With `create`, create the streams if they are absent."""
    from armful.adapters.nats.address import Address
    from armful.adapters.nats.cluster import open_cluster

    return open_cluster(Address(urls), create=create)


@dataclass(frozen=True)
class StateLocation:
    """Set `directory` or `cluster`. Only a cluster imports NATS, which is an optional extra."""

    directory: Path | None = None
    cluster: str | None = None

    @asynccontextmanager
    async def open_store(self) -> AsyncIterator[Store]:
        """Open a connection of the caller's own, which can do everything except commit."""
        if self.directory is not None:
            with SqliteStore(self.directory) as store:
                yield store
            return
        from armful.adapters.nats.store import ClusterStore

        async with connect_to_cluster(str(self.cluster)) as cluster:
            yield ClusterStore(cluster)

    async def read_engine_status(self, store: Store) -> EngineStatus:
        """Return the health of the engine or workers. `store` comes from `open_store`."""
        if self.directory is not None:
            health, workers = read_health(self.directory), None
        else:
            from armful.adapters.nats.membership import read_cluster_health

            health, workers = await read_cluster_health(_get_cluster(store))
        if health is None:
            last_health = await read_last_health(store)
            last_problems = last_health.problems if last_health else []
            return EngineStatus(running=False, last_problems=last_problems, workers=workers)
        return EngineStatus(
            running=True,
            problems=health.problems,
            refused_config=health.refused_config,
            pid=health.pid or None,
            workers=workers,
        )

    def get_name_error(self, store: Store, name: str) -> str:
        """Return why the broker cannot carry the app name or device id `name`, or ""."""
        return "" if self.cluster is None else _get_cluster(store).get_name_error(name)

    async def write_backup(self, target: Path) -> None:
        """Write a consistent copy of the state to the new state directory `target`."""
        if self.directory is not None:
            await asyncio.to_thread(_copy_database, self.directory, target)
            return
        from armful.adapters.nats.backup import back_up_cluster

        async with connect_to_cluster(str(self.cluster)) as cluster:
            await back_up_cluster(cluster, target)


def _get_cluster(store: Store) -> "Cluster":
    return cast("ClusterStore", store).cluster


def _copy_database(source: Path, target: Path) -> None:
    with SqliteStore(source) as store:
        store.backup(target)
