"""The queue of operator commands: one message each in the control stream."""

import secrets

import msgspec
from msgspec.structs import replace

from armful.adapters.nats.cluster import Cluster
from armful.adapters.nats.device_log import DeviceLog
from armful.engine.ports import OperatorCommand

COMMAND_PREFIX = "order."  # the stored subject since format 1


async def enqueue_command(cluster: Cluster, command: OperatorCommand) -> int:
    """Store `command` and return its id, which is its sequence number."""
    partition = cluster.get_partition((command.app, command.device))
    subject = f"{COMMAND_PREFIX}{partition}.{secrets.token_hex(8)}"
    return await cluster.control.compare_and_swap(subject, msgspec.msgpack.encode(command), 0)


async def list_pending_commands(cluster: Cluster, partition: int | None) -> list[OperatorCommand]:
    """Return the unapplied commands of all partitions, or of the caller's own `partition`."""
    pattern = f"{COMMAND_PREFIX}{'*' if partition is None else partition}.*"
    pending, sequence = [], 0
    while message := await cluster.control.get_next_message(pattern, sequence):
        sequence = message.sequence
        command = replace(msgspec.msgpack.decode(message.data, type=OperatorCommand), id=sequence)
        last = await DeviceLog(cluster, (command.app, command.device)).get_last_record()
        if last is None or last.last_command_id < command.id:
            pending.append(command)
        elif partition is not None:
            await delete_command(cluster, command)  # its worker failed before deleting it
    return pending


async def delete_command(cluster: Cluster, command: OperatorCommand) -> None:
    message = await cluster.control.get_message(command.id)
    if message and message.subject.startswith(COMMAND_PREFIX):
        await cluster.control.purge(message.subject)
