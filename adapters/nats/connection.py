"""A connection to any reachable NATS node, and detection of node failures."""

import asyncio
import random
import ssl
import time
from collections import deque
from contextlib import suppress

from nats import errors
from nats.aio.client import Client

from armful.adapters.nats.address import Address
from armful.engine.ports import StoreUnavailableError
from armful.engine.protocol.errors import ArmfulError

FAILOVER_SECONDS = 20.0
"""How long a node failure can disrupt MQTT: an election of up to 9 s, then stalled requests."""
_MAX_CONCURRENT_REQUESTS = 256
_RECONNECT_INTERVAL_SECONDS = 0.2
_MONITOR_RETRY_SECONDS = 1.0


class TransientRequestError(Exception):
    """A request that can be retried. It may or may not have taken effect."""


class Connection:
    """Reconnects on demand. nats-py's reconnection is off, as it would replay stale writes."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.request_slots = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
        self.mqtt_handshake_lock = asyncio.Lock()
        """NATS creates a session's consumer under one lock, so concurrent handshakes time out."""
        self.max_payload = 0
        self.server_version = (0, 0)
        self.permission_error = ""
        """The server's last permissions violation, which explains a request's timeout."""
        self.failover_started = asyncio.Event()
        """Set and cleared at each `report_disruption`."""
        self._urls = deque(random.sample(address.urls, len(address.urls)))
        self._client = Client()
        self._connect_lock = asyncio.Lock()
        self._next_attempt_time = self._failover_end_time = 0.0
        self._connect_error = ""

    async def open(self) -> None:
        """Connect, or raise `StoreUnavailableError`."""
        try:
            await self.get_client()
        except TransientRequestError as error:
            raise StoreUnavailableError(
                f"Cannot reach NATS at {self.address}: {error}. Check that it runs there."
            ) from None

    async def close(self) -> None:
        await _close_client(self._client)

    async def get_client(self) -> Client:
        """Return a connected client. Raises `TransientRequestError` if no node is reachable."""
        if not self._client.is_connected:
            async with self._connect_lock:
                if not self._client.is_connected:
                    await self._reconnect()
        return self._client

    @property
    def in_failover(self) -> bool:
        """Whether a disruption was reported in the last `FAILOVER_SECONDS`."""
        return time.monotonic() < self._failover_end_time

    def report_disruption(self) -> None:
        """Record evidence that a node has failed."""
        self._failover_end_time = time.monotonic() + FAILOVER_SECONDS
        self.failover_started.set()
        self.failover_started.clear()

    async def monitor_nodes(self) -> None:
        """Report a disruption whenever any node stops answering pings. Runs until cancelled."""
        await asyncio.gather(*map(self._monitor_node, self.address.urls))

    async def _monitor_node(self, url: str) -> None:
        while True:
            with suppress(TransientRequestError, ArmfulError):
                closed = asyncio.Event()
                client = await self._connect(url, closed)
                try:
                    await closed.wait()
                    self.report_disruption()
                finally:
                    await _close_client(client)
            await asyncio.sleep(_MONITOR_RETRY_SECONDS)

    async def _reconnect(self) -> None:
        if time.monotonic() < self._next_attempt_time:
            raise TransientRequestError(self._connect_error)  # one attempt serves all waiters
        await self.close()
        for _ in range(len(self._urls)):
            self._urls.rotate()
            try:
                client = self._client = await self._connect(self._urls[0])
            except TransientRequestError as error:
                self._connect_error = str(error)
            else:
                version = client.connected_server_version
                self.server_version = (version.major, version.minor)
                self.max_payload = client.max_payload
                return
        self._next_attempt_time = time.monotonic() + _RECONNECT_INTERVAL_SECONDS
        raise TransientRequestError(self._connect_error)

    async def _connect(self, url: str, closed: asyncio.Event | None = None) -> Client:
        client = Client()
        connect_errors: list[Exception] = []

        async def record_error(error: Exception) -> None:
            if not client.is_connected:
                connect_errors.append(error)
            elif "permissions violation" in str(error).lower():
                self.permission_error = f"this user lacks a permission ({error})"

        async def record_close() -> None:
            if closed:
                closed.set()

        try:
            await client.connect(
                url,
                name="armful",
                user=self.address.username,
                password=self.address.password,
                tls=self.address.tls,
                error_cb=record_error,
                closed_cb=record_close,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                ping_interval=1,
                max_outstanding_pings=3,
            )
        except (errors.Error, OSError) as error:
            await _close_client(client)
            cause = connect_errors[-1] if connect_errors else error
            raise _classify_connect_error(url, cause) from None
        return client


def _classify_connect_error(url: str, cause: Exception) -> Exception:
    """Return an `ArmfulError` if retrying cannot help, else a `TransientRequestError`."""
    if isinstance(cause, ssl.SSLCertVerificationError):
        return ArmfulError(
            f"The certificate of {url} cannot be verified: {cause.verify_message}. Use the name "
            "that it was issued for, and set $ARMFUL_CLUSTER_CA_FILE to its issuer's certificate."
        )
    if isinstance(cause, errors.SecureConnWantedError):
        return ArmfulError(f"{url} does not offer TLS. Enable TLS on that node, or use nats://.")
    if "authorization violation" in str(cause).lower():
        return ArmfulError(
            f"{url} rejected the credentials. Check $ARMFUL_CLUSTER_USERNAME, and "
            "$ARMFUL_CLUSTER_PASSWORD or $ARMFUL_CLUSTER_PASSWORD_FILE."
        )
    if isinstance(cause, BrokenPipeError | ConnectionResetError | errors.UnexpectedEOF):
        return TransientRequestError(
            "the node closed the connection, as it does for wrong credentials or a missing client "
            "certificate"
        )
    return TransientRequestError(str(cause) or "the connection timed out")


async def _close_client(client: Client) -> None:
    if client.options and not client.is_closed:
        with suppress(errors.Error, OSError):
            await asyncio.wait_for(client.close(), 1)
