"""The exclusive right to serve one partition, acquired and released by compare-and-swap."""

import asyncio
import time

import msgspec
from msgspec import Struct

from armful.adapters.nats.stream import StoredMessage, Stream, gather_all

LOCK_VALIDITY_SECONDS = 1.5
"""How long a verified lock is trusted. It is well below the heartbeat timeout."""
CLAIM_PREFIX = "tenure."  # the stored subject since format 1


class Claim(Struct):
    """The stored state of a partition's lock."""

    holder: str = ""
    """A worker's name, or "" if the partition is free."""
    revision: int = 0
    """When stored, the revision that it replaces, which makes it unique. When read, its own."""


class PartitionLock:
    def __init__(self, control: Stream, partition: int, holder: str, revision: int = 0) -> None:
        """The lock is not held until `renew` has replaced the claim at `revision`."""
        self.partition, self.revision = partition, revision
        self._control, self._holder = control, holder
        self._subject = f"{CLAIM_PREFIX}{partition}"
        self._write_lock = asyncio.Lock()
        self._valid_until = 0.0

    async def renew(self) -> None:
        """Write the claim. Raises `FencedError` if another worker has claimed it at any time."""
        async with self._write_lock:
            start_time = time.monotonic()
            await self._write_claim(self._holder)
            self.extend_validity(start_time)

    @property
    def is_valid(self) -> bool:
        """Whether the lock was seen to be held in the last `LOCK_VALIDITY_SECONDS`."""
        return time.monotonic() < self._valid_until

    async def verify(self) -> None:
        """Renew the lock unless it is valid."""
        if not self.is_valid:
            await self.renew()

    def extend_validity(self, read_time: float) -> None:
        """Record that a read begun at `read_time` (monotonic seconds) showed this revision."""
        self._valid_until = max(self._valid_until, read_time + LOCK_VALIDITY_SECONDS)

    async def force_acquire(self) -> None:
        """Replace any claim. Its holder is fenced within `LOCK_VALIDITY_SECONDS`."""
        claim = msgspec.json.encode(Claim(self._holder))
        self.revision = await self._control.publish(self._subject, claim)

    async def release(self) -> None:
        async with self._write_lock:
            self._valid_until = 0.0
            await self._write_claim("")

    async def _write_claim(self, holder: str) -> None:
        claim = msgspec.json.encode(Claim(holder, self.revision))
        self.revision = await self._control.compare_and_swap_contended(
            self._subject, claim, self.revision
        )


def decode_claim(message: StoredMessage) -> Claim:
    return Claim(msgspec.json.decode(message.data, type=Claim).holder, message.sequence)


async def read_claims(control: Stream, partition_count: int) -> list[Claim]:
    """Return the claim of each partition, by index."""
    subjects = (f"{CLAIM_PREFIX}{partition}" for partition in range(partition_count))
    messages = await gather_all(map(control.get_last_message, subjects))
    return [decode_claim(message) if message else Claim() for message in messages]
