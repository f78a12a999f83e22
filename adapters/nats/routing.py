"""The mapping of devices to partitions, and the names that NATS accepts in a topic."""

import asyncio
import re
import secrets
from contextlib import suppress

from nats import errors

from armful.adapters.nats.connection import Connection, TransientRequestError
from armful.engine.ports import DeviceKey, StoreUnavailableError
from armful.engine.protocol.errors import ArmfulError
from armful.engine.protocol.topics import build_topic

INBOUND_ROOT = "armful-in"
INBOUND_MESSAGE_TYPES = ("hello", "loss")
MAX_PARTITIONS = 1024

_PROBE_DEVICE_COUNT = 16
_PROBE_TIMEOUT_SECONDS = 5.0
_WHITESPACE = re.compile(r"[\x00-\x20\x7f]")
_FIRST_VERSION_WITH_DOTS = (2, 10)


def get_partition(key: DeviceKey, partition_count: int) -> int:
    """Return the result of NATS's `partition` mapping: FNV-1a of the two subject tokens."""
    digest = 0x811C9DC5
    for byte in "".join(key).replace(".", "//").encode():
        digest = (digest ^ byte) * 0x01000193 & 0xFFFFFFFF
    return digest % partition_count


def convert_to_subject(topic: str) -> str:
    """Return the NATS subject of an MQTT `topic` that has no empty level."""
    return ".".join(level.replace(".", "//") for level in topic.split("/"))


def convert_to_topic(subject: str) -> str:
    """Return the MQTT topic of a NATS `subject`: the inverse of `convert_to_subject`."""
    return "/".join(token.replace("//", ".") for token in subject.split("."))


def get_name_error(name: str, server_version: tuple[int, int]) -> str:
    """Return why NATS `server_version` rejects an app name or device id, or "" if it does not."""
    if name in ("*", ">"):
        return f"NATS treats {name!r} as a wildcard"
    if _WHITESPACE.search(name):
        return "NATS does not accept white space in a topic"
    if "." in name and server_version < _FIRST_VERSION_WITH_DOTS:
        return "NATS before 2.10 does not accept a dot in a topic"
    return ""


async def detect_partition_count(connection: Connection) -> int:
    """Return the partition count of the node's subject mapping, by publishing probe messages.

    This also validates the mapping, without which workers would silently receive nothing.
    """
    app = f"probe-{secrets.token_hex(4)}"
    keys = [(app, secrets.token_hex(4)) for _ in range(_PROBE_DEVICE_COUNT)]
    try:
        mapped_subjects = await _publish_probes(connection, app, keys)
    except (TransientRequestError, errors.Error, OSError) as error:
        raise StoreUnavailableError(f"NATS at {connection.address}: {error}") from None
    for count in range(1, MAX_PARTITIONS + 1):
        if mapped_subjects == {
            f"{INBOUND_ROOT}.{get_partition(key, count)}.{'.'.join(key)}.{message_type}"
            for key in keys
            for message_type in INBOUND_MESSAGE_TYPES
        }:
            return count
    raise ArmfulError(
        f"NATS at {connection.address} does not route devices to 1 to {MAX_PARTITIONS} partitions. "
        "Put the mappings of deploy/nats/routing.conf in every node's config, in this user's "
        "account; see docs/cluster.md."
    )


async def _publish_probes(connection: Connection, app: str, keys: list[DeviceKey]) -> set[str]:
    """Publish as the devices `keys`, and return the subjects on which the messages arrive."""
    client = await connection.get_client()
    topics = [build_topic(*key, kind) for key in keys for kind in INBOUND_MESSAGE_TYPES]
    mapped = await client.subscribe(f"{INBOUND_ROOT}.*.{app}.*.*")
    unmapped = await client.subscribe(convert_to_subject(build_topic(app, "*", "loss")))
    for topic in topics:
        await client.publish(convert_to_subject(topic))
    subjects: set[str] = set()
    with suppress(TimeoutError):
        async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
            while len(subjects) < len(topics) and not unmapped.pending_msgs:
                if mapped.pending_msgs:
                    subjects.add((await mapped.next_msg()).subject)
                else:
                    await asyncio.sleep(0.005)
    await mapped.unsubscribe()
    await unmapped.unsubscribe()
    return subjects
