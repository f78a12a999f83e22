"""The options that the operator commands share, and the service that they select."""

import asyncio
import gc
import getpass
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar

import msgspec
from typer import Option

from armful.adapters.operations.service import FleetService
from armful.adapters.operations.state_location import StateLocation, connect_to_cluster
from armful.engine.protocol.errors import ArmfulError

if TYPE_CHECKING:
    from armful.adapters.http.client import RemoteFleetService
    from armful.adapters.nats.cluster import Cluster as OpenCluster

T = TypeVar("T")

DEFAULT_STATE = Path("armful-state")

Service: TypeAlias = "FleetService | RemoteFleetService"

State = Annotated[Path, Option(metavar="DIR", help="The engine's state directory.")]
Cluster = Annotated[
    str | None,
    Option(metavar="URL,...", help="Use this NATS cluster: nats://HOST:PORT, or tls:// for TLS."),
]
Server = Annotated[
    str | None,
    Option(metavar="URL", help="Use this engine's HTTP API, with the token in ARMFUL_API_TOKEN."),
]
AppFilter = Annotated[str | None, Option(metavar="NAME", help="Only this app.")]
DeviceFilter = Annotated[
    str | None, Option(metavar="ID", help="Only this device, or those that match this glob.")
]
GroupFilter = Annotated[str | None, Option(metavar="NAME", help="Only the devices of this group.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would change, and change nothing.")]
Since = Annotated[
    str | None,
    Option(metavar="TIME", help="Start of the period: an age such as 7d, or a UTC date or time."),
]
Until = Annotated[str | None, Option(metavar="TIME", help="End of the period, in the same form.")]


def check_cluster(state: Path = DEFAULT_STATE) -> None:
    """Raise `ArmfulError` if --cluster cannot be used. Call it before importing NATS."""
    if state != DEFAULT_STATE:
        raise ArmfulError(
            "A cluster keeps its state in NATS, so give --state or --cluster, not both. "
            "`armful migrate` moves a state directory into a cluster."
        )
    if find_spec("nats") is None:
        raise ArmfulError(
            "The NATS client is not installed. Install Armful with its `cluster` extra, as in "
            'pip install ".[cluster]".'
        )


def connect(urls: str, *, create: bool = False) -> AbstractAsyncContextManager["OpenCluster"]:
    """Connect to the cluster at `urls`. With `create`, create its streams if they are absent."""
    check_cluster()
    return connect_to_cluster(urls, create=create)


def call_service(
    state: Path, cluster: str | None, server: str | None, call: Callable[[Service], Awaitable[T]]
) -> T:
    """Open the service that --state, --cluster or --server selects, and return `call(service)`."""

    async def run_call() -> T:
        async with _open_service(state, cluster, server) as service:
            return await call(service)

    gc.set_threshold(100_000)  # at the default, collections take a third of a large fleet's scan
    return asyncio.run(run_call())


async def list_hosting_apps(service: Service, app: str | None) -> list[str]:
    """Return `[app]`, or if it is None, the configured hosting apps. There is at least one."""
    if app is not None:
        return [app]
    hosting_apps = [each for each in (await service.get_status()).apps if each.kind == "hosting"]
    if not hosting_apps:
        raise ArmfulError("The state has no hosting app.")
    return [each.app for each in [a for a in hosting_apps if a.configured] or hosting_apps]


def print_json(value: Any) -> None:
    """Print `value`, which may contain records of the service, as one line of JSON."""
    print(msgspec.json.encode(value).decode(), flush=True)


@asynccontextmanager
async def _open_service(
    state: Path, cluster: str | None, server: str | None
) -> AsyncIterator[Service]:
    if server is not None:
        if cluster is not None or state != DEFAULT_STATE:
            raise ArmfulError("Give only one of --state, --cluster and --server.")
        from armful.adapters.http.client import connect_to_server

        async with connect_to_server(server) as service:
            yield service
        return
    location = StateLocation(directory=state)
    if cluster is not None:
        check_cluster(state)
        location = StateLocation(cluster=cluster)
    async with location.open_store() as store:
        yield FleetService(store, location, f"local:{_get_user_name()}")


def _get_user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under a user id that has no name
        return str(os.getuid())
