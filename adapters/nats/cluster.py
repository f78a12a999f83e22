"""The streams that Armful keeps in NATS, and their stored format and partition count."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from msgspec import Struct

from armful.adapters.nats import routing
from armful.adapters.nats.address import Address
from armful.adapters.nats.connection import Connection
from armful.adapters.nats.heartbeats import read_heartbeats
from armful.adapters.nats.stream import Stream
from armful.engine.ports import DeviceKey, StoreUnavailableError
from armful.engine.protocol.errors import ArmfulError

FORMAT = 2
"""Format 2 adds the label journal, metrics, documents and fields to device records."""


class _Layout(Struct):
    format: int
    partition_count: int = msgspec.field(default=0, name="partitions")


class Cluster:
    """An open connection and the cluster's streams. Create it with `open_cluster`."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.state = Stream(connection, "state")
        """The device logs and the layout."""
        self.control = Stream(connection, "control")
        """Locks, heartbeats and commands: the last message of each subject. NATS 2.9 tracks every
        deletion since a stream's oldest message, so nothing long-lived is stored here."""
        self.documents = Stream(connection, "documents")
        """Tokens, applied configs and other named values: the last message of each subject."""
        self.metrics = Stream(connection, "metrics")
        """A checkpoint of the metric buckets, and each partition's later increments."""
        self.labels = Stream(connection, "labels")
        """The journal of predictions and labels."""
        self.partition_count = 0

    def get_partition(self, key: DeviceKey) -> int:
        return routing.get_partition(key, self.partition_count)

    def get_name_error(self, name: str) -> str:
        """Return why this cluster rejects an app name or device id, or "" if it does not."""
        return routing.get_name_error(name, self.connection.server_version)

    async def _initialize(self) -> None:
        await self.state.exists()  # waits for an election, so the probes use a live connection
        mapped_count = await routing.detect_partition_count(self.connection)
        await self.control.create(max_msgs_per_subject=1)
        await self.state.create()
        if not await self.state.get_last_message("layout"):
            await self._create_format_2_streams()
            await self._write_layout(mapped_count)
        layout = await self._read_layout()
        if mapped_count != self.partition_count:
            raise ArmfulError(
                f"NATS routes devices to {mapped_count} partitions, but the stored state has "
                f"{self.partition_count}. Restore the mappings. To change the partition count, "
                "take a backup and migrate it into a new cluster."
            )
        if layout.format < FORMAT:
            now = time.time()
            heartbeats = await read_heartbeats(self.control)
            if names := [each.worker for each in heartbeats if each.is_recent(now)]:
                raise StoreUnavailableError(
                    f"Workers of an earlier Armful release are running: {', '.join(names)}. They "
                    "cannot read what this release writes. Stop them to complete the upgrade."
                )
            await self._write_layout(mapped_count)

    async def _create_format_2_streams(self) -> None:
        await self.documents.create(max_msgs_per_subject=1)
        await self.metrics.create()
        await self.labels.create()

    async def _write_layout(self, partition_count: int) -> None:
        """Workers that start together all write the same value, so this needs no comparison."""
        await self.state.publish("layout", msgspec.json.encode(_Layout(FORMAT, partition_count)))

    async def _read_layout(self) -> _Layout:
        location = f"NATS at {self.connection.address}"
        if not (
            stored := await self.state.exists() and await self.state.get_last_message("layout")
        ):
            raise ArmfulError(
                f"{location} holds no Armful state. Run `armful serve --cluster` first."
            )
        layout = msgspec.json.decode(stored.data, type=_Layout)
        if layout.format > FORMAT:
            raise ArmfulError(
                f"{location} holds state in format {layout.format}, and this Armful reads up to "
                f"{FORMAT}. Upgrade Armful."
            )
        if layout.format == 1:
            await self._create_format_2_streams()  # format 1 workers ignore them
        self.partition_count = layout.partition_count
        return layout


@asynccontextmanager
async def open_cluster(address: Address, *, create: bool = False) -> AsyncIterator[Cluster]:
    """Connect to `address`. With `create`, validate the mappings and create or upgrade streams."""
    connection = Connection(address)
    try:
        await connection.open()
        cluster = Cluster(connection)
        await (cluster._initialize() if create else cluster._read_layout())
        yield cluster
    finally:
        await connection.close()
