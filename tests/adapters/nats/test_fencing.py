"""What stops a replaced worker, and what makes a retried write count once."""

import asyncio

import pytest

from armful.adapters.common.broker import Broker
from armful.adapters.nats import partition_lock, partition_store
from armful.adapters.nats.bus import PartitionBus
from armful.adapters.nats.partition_lock import PartitionLock
from armful.adapters.nats.store import ClusterStore
from armful.adapters.nats.stream import FencedError
from armful.engine.ports import Message, OperatorCommand, StoreUnavailableError
from tests.harness.cluster import Nats, lose_next_reply, open_partition_store
from tests.harness.stores import ScriptedDevice

pytestmark = pytest.mark.cluster
KEY, OTHER_KEY = ("cams", "d1"), ("cams", "d2")


@pytest.fixture
def nats(tmp_path, monkeypatch):
    monkeypatch.setattr(partition_lock, "LOCK_VALIDITY_SECONDS", 0.0)
    with Nats(tmp_path, partitions=1) as started:
        yield started


@pytest.mark.parametrize("current", [False, True])
async def test_one_of_many_concurrent_writers_wins_on_three_nodes(tmp_path, current):
    """NATS 2.9 accepts all overlapping writes. Since 2.11, the losers get error 10164."""
    max_winner_count = 1 if current else 2  # on 2.9, a delayed write can follow a confirmed one
    with Nats(tmp_path, nodes=3, partitions=1, current=current) as nats:
        async with nats.open(create=True) as cluster:
            store, revision, document = ClusterStore(cluster), 0, None
            for _ in range(3):
                locks = [PartitionLock(cluster.control, 0, f"w{i}", revision) for i in range(8)]
                results = await asyncio.gather(*(x.renew() for x in locks), return_exceptions=True)
                assert set(map(type, results)) == {type(None), FencedError}
                assert results.count(None) <= max_winner_count
                revision = max(lock.revision for lock in locks)

                expected = document.revision if document else 0
                writes = (store.put_document("name", b"%d" % i, expected) for i in range(8))
                results = await asyncio.gather(*writes)
                document = await store.get_document("name")
                assert results[int(document.body)] and results.count(True) <= max_winner_count


async def test_a_replaced_worker_commits_nothing_even_once_the_partition_is_free(cluster):
    device, stale = ScriptedDevice(KEY), await open_partition_store(cluster, "old")
    await stale.commit([device.build_change()])
    await stale.submit_command(OperatorCommand(*KEY, "reset"))
    store = await open_partition_store(cluster, "new")
    await store.lock.release()
    with pytest.raises(FencedError):
        await stale.commit([ScriptedDevice(OTHER_KEY).build_change()], await stale.list_commands())
    await device.check(store)
    assert await store.count_devices() == len(await store.list_commands()) == 1


async def test_a_log_does_not_fork_if_a_worker_is_suspended_after_verifying_its_lock(cluster):
    device, stale = ScriptedDevice(KEY), await open_partition_store(cluster, "old")
    await stale.commit([device.build_change()])

    async def replace_worker():
        store = await open_partition_store(cluster, "new")
        await store.load(KEY)
        await store.commit([device.build_change()])

    stale.lock.verify = replace_worker
    with pytest.raises(FencedError):
        await stale.commit([ScriptedDevice(KEY).build_change(at=2)])
    assert await device.check(ClusterStore(cluster)) == device.entries


async def test_a_replaced_worker_neither_publishes_nor_reconnects(nats, cluster):
    stale = await open_partition_store(cluster, "old")
    await open_partition_store(cluster, "new")
    bus = PartitionBus(cluster, stale.lock, [Broker(nats.mqtt_url)])
    with pytest.raises(FencedError):
        await bus.publish([Message("armful/cams/d1/decision", b"{}")])
    with pytest.raises(FencedError):
        await asyncio.wait_for(bus.run(None), 60)


@pytest.mark.parametrize("size", [50, 2_500_000])
async def test_a_commit_whose_reply_was_lost_counts_once(cluster, monkeypatch, size):
    devices = [ScriptedDevice(KEY), ScriptedDevice(OTHER_KEY)]
    store = await open_partition_store(cluster)
    changes = [device.build_change(size=size) for device in devices]
    for stream, subject in ((cluster.control, "tenure"), (cluster.state, "log")):
        lose_next_reply(monkeypatch, stream, subject)
        with pytest.raises(StoreUnavailableError):
            await store.commit(changes)
    await store.commit(changes)
    await store.commit([device.build_change() for device in devices])
    for device in devices:
        assert await device.check(store) == device.entries


async def test_a_command_is_applied_once_if_its_worker_fails_before_deleting_it(
    cluster, monkeypatch
):
    store = await open_partition_store(cluster, "old")
    await store.submit_command(OperatorCommand(*KEY, "reset"))

    async def fail(*_):
        raise StoreUnavailableError("killed")

    monkeypatch.setattr(partition_store, "delete_command", fail)
    with pytest.raises(StoreUnavailableError):
        await store.commit([ScriptedDevice(KEY).build_change()], await store.list_commands())
    successor = await open_partition_store(cluster, "new")
    assert await successor.list_commands() == await cluster.control.list_subjects("order.>") == []
