"""Assigning partitions to workers, and detecting failed workers."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from armful.adapters.common.health import Health
from armful.adapters.nats import membership
from armful.adapters.nats.commands import enqueue_command
from armful.adapters.nats.heartbeats import Heartbeat, read_heartbeats
from armful.adapters.nats.membership import Membership, assign_partitions
from armful.adapters.nats.partition_lock import PartitionLock
from armful.engine.ports import OperatorCommand


@given(
    st.lists(st.sampled_from(["", "gone", *"abcde"]), min_size=1, max_size=40),
    st.lists(st.sampled_from("abcde"), min_size=1, unique=True),
)
def test_assignment_is_even_deterministic_and_stable(holders, workers):
    assignees = assign_partitions(holders, workers)
    sizes = [Counter(assignees)[worker] for worker in workers]
    assert sum(sizes) == len(holders) and max(sizes) - min(sizes) <= 1
    assert assignees == assign_partitions(holders, workers[::-1])
    assert assignees == assign_partitions(assignees, workers)
    for worker, size in zip(workers, sizes, strict=True):
        retained_count = sum(a == b == worker for a, b in zip(holders, assignees, strict=True))
        assert retained_count == min(size, holders.count(worker))


@pytest.mark.cluster
async def test_a_view_follows_changes_and_expires_an_unchanged_heartbeat(cluster, monkeypatch):
    def create_heartbeat(name):
        return Heartbeat(name, Health(0.0, []))

    view = Membership(cluster)
    await view.update(create_heartbeat("a"))
    await Membership(cluster).update(create_heartbeat("b"))
    await (lock := PartitionLock(cluster.control, 1, "b")).renew()
    await enqueue_command(cluster, OperatorCommand("cams", "d1", "reset"))
    assert await view.update(create_heartbeat("a"))
    assert set(view.heartbeats) == {"a", "b"}
    assert (view.claims[1].holder, view.claims[1].revision) == ("b", lock.revision)
    assert view.partitions_with_commands == {cluster.get_partition(("cams", "d1"))}

    monkeypatch.setattr(membership, "HEARTBEAT_TIMEOUT_SECONDS", 0.01)
    await asyncio.sleep(0.02)
    await view.update(create_heartbeat("a"))
    assert list(view.heartbeats) == [each.worker for each in await read_heartbeats(cluster.control)]
    assert list(view.heartbeats) == ["a"]
