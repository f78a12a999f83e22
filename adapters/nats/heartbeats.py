"""The heartbeat that each worker overwrites in the control stream."""

import msgspec
from msgspec import Struct

from armful.adapters.common.health import Health
from armful.adapters.nats.stream import StoredMessage, Stream, gather_all

HEARTBEAT_PREFIX = "worker."
_MAX_AGE_SECONDS = 10.0  # includes an allowance for clock skew


class Heartbeat(Struct):
    worker: str
    health: Health
    device_count: int = msgspec.field(default=0, name="devices")
    config_digest: int = 0
    leaving: bool = False
    revision: int = 0
    """The message's sequence number, set when it is read."""

    def is_recent(self, now: float) -> bool:
        """Compare wall clocks. Only status and upgrades use this; failover uses revisions."""
        return now - self.health.at < _MAX_AGE_SECONDS


async def write_heartbeat(control: Stream, heartbeat: Heartbeat) -> int:
    """Store `heartbeat` and return its revision."""
    subject = HEARTBEAT_PREFIX + heartbeat.worker
    return await control.publish(subject, msgspec.json.encode(heartbeat))


async def delete_heartbeat(control: Stream, worker: str, revision: int | None = None) -> None:
    """Delete the heartbeat of `worker`, unless it is newer than `revision`."""
    await control.purge(HEARTBEAT_PREFIX + worker, revision and revision + 1)


def decode_heartbeat(message: StoredMessage) -> Heartbeat:
    heartbeat = msgspec.json.decode(message.data, type=Heartbeat)
    heartbeat.revision = message.sequence
    return heartbeat


async def read_heartbeats(control: Stream) -> list[Heartbeat]:
    subjects = await control.list_subjects(f"{HEARTBEAT_PREFIX}*")
    messages = await gather_all(map(control.get_last_message, subjects))
    return [decode_heartbeat(message) for message in messages if message]
