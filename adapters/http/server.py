"""Running an application under uvicorn, on its own thread with its own store connection."""

import asyncio
import ipaddress
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import structlog
import uvicorn
from fastapi import FastAPI
from prometheus_client import CollectorRegistry

from armful.adapters.http.application import (
    Extension,
    GetHealth,
    create_application,
    create_metrics_application,
)
from armful.adapters.operations.service import FleetService
from armful.adapters.operations.state_location import StateLocation
from armful.adapters.operations.tokens import TOKEN_VARIABLE, TokenRegistry, read_environment_token
from armful.engine.ports import Store
from armful.engine.protocol.errors import ArmfulError

log = structlog.get_logger()

MAX_CONNECTION_COUNT = 512
_SHUTDOWN_TIMEOUT_SECONDS = 2

_BuildApplication = Callable[[Store], Awaitable[FastAPI]]


@contextmanager
def serve_http(
    address: str | int,
    location: StateLocation,
    get_health: GetHealth,
    registry: CollectorRegistry,
    *,
    tls_cert_file: str | Path | None = None,
    tls_key_file: str | Path | None = None,
    extensions: Sequence[Extension] = (),
) -> Iterator[str]:
    """Serve the API, /health, /metrics and `extensions` until the block ends. Yields the URL.

    `address` is a port on loopback, or "HOST:PORT". The state at `location` must exist.
    """
    token = read_environment_token()
    _validate_certificate(tls_cert_file, tls_key_file)

    async def build_application(store: Store) -> FastAPI:
        await _prepare_tokens(TokenRegistry(store, token), location, token)
        service = FleetService(store, location, environment_token=token)
        return create_application(service, get_health, registry, extensions)

    with (
        _listen(str(address), "the API") as listener,
        _run_server(listener, location, build_application, tls_cert_file, tls_key_file),
    ):
        host, port = listener.getsockname()[:2]
        if not tls_cert_file and not ipaddress.ip_address(host).is_loopback:
            log.warning("tokens cross the network unencrypted; set --tls-cert and --tls-key")
        host = f"[{host}]" if ":" in host else host
        url = f"{'https' if tls_cert_file else 'http'}://{host}:{port}"
        log.info("HTTP is listening", url=url)
        yield url


@contextmanager
def serve_metrics(
    address: str | int, location: StateLocation, get_health: GetHealth, registry: CollectorRegistry
) -> Iterator[None]:
    """Serve only /health and /metrics at `address` until the block ends."""

    async def build_application(store: Store) -> FastAPI:
        return create_metrics_application(FleetService(store, location), get_health, registry)

    with (
        _listen(str(address), "metrics") as listener,
        _run_server(listener, location, build_application),
    ):
        yield


async def _prepare_tokens(
    tokens: TokenRegistry, location: StateLocation, environment_token: str | None
) -> None:
    if location.directory and (path := await tokens.create_initial_token(location.directory)):
        log.info("created an admin token", file=str(path))
    if not environment_token and not await tokens.list_tokens():
        log.warning(f"the API has no token; run `armful tokens create`, or set {TOKEN_VARIABLE}")


def _validate_certificate(cert_file: str | Path | None, key_file: str | Path | None) -> None:
    if key_file and not cert_file:
        raise ArmfulError("A TLS key needs its certificate. Set --tls-cert too.")
    if cert_file:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert_file, key_file, "")
        except OSError as error:
            raise ArmfulError(
                f"Cannot use the certificate {cert_file} with the key {key_file or cert_file}: "
                f"{error.strerror}. Give a PEM certificate and its unencrypted PEM key."
            ) from None


def _listen(address: str, purpose: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, int(port)), family=family)
    except (OSError, ValueError, OverflowError) as error:
        raise ArmfulError(
            f"Cannot serve {purpose} at {address!r}: {error}. Give a free PORT or HOST:PORT."
        ) from None
    # Connections inherit it. Without it, each response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _run_server(
    listener: socket.socket,
    location: StateLocation,
    build_application: _BuildApplication,
    cert_file: str | Path | None = None,
    key_file: str | Path | None = None,
) -> Iterator[None]:
    started: Future[uvicorn.Server] = Future()

    async def serve() -> None:
        async with location.open_store() as store:
            config = uvicorn.Config(
                await build_application(store),
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="critical",  # the application logs its errors; a URL may hold a token
                access_log=False,
                server_header=False,
                limit_concurrency=MAX_CONNECTION_COUNT,
                timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
                ssl_certfile=cert_file,
                ssl_keyfile=key_file,
            )
            started.set_result(server := uvicorn.Server(config))
            await server.serve([listener])

    def run_thread() -> None:
        try:
            asyncio.run(serve())
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)

    thread = threading.Thread(target=run_thread, name="http", daemon=True)
    thread.start()
    server = started.result()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(_SHUTDOWN_TIMEOUT_SECONDS + 1)
