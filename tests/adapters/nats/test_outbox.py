"""Predictions, labels and metrics count once across partitions, failovers and retention."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from armful.adapters.nats import served_store
from armful.adapters.nats.served_store import ServedStore
from armful.adapters.nats.store import ClusterStore
from armful.adapters.nats.stream import FencedError
from armful.adapters.sqlite.label_table import EXPIRED_RETENTION_SECONDS
from armful.engine.ports import Label, PendingPrediction, StoreUnavailableError
from tests.harness.cluster import lose_next_reply, open_partition_store
from tests.harness.stores import ScriptedDevice

pytestmark = pytest.mark.cluster
KEYS = [("cams", "d1"), ("cams", "d0")]  # of partitions 0 and 1


def build_change(device, *prediction_ids, record=b"r", **fields):
    predictions = [PendingPrediction(each, 100.0, record) for each in prediction_ids]
    metrics = {0: {"commits": [1.0]}}
    return replace(
        device.build_change(snapshot=True), predictions=predictions, metrics=metrics, **fields
    )


async def count_commits(cluster):
    return (await ClusterStore(cluster).list_metrics("cams", 0, 1, 5))[0]["commits"][0]


async def list_matched_ids(store):
    return [each.label.prediction_id for each in await store.list_matched_labels(100)]


async def test_a_label_reaches_only_the_partition_of_its_prediction(cluster):
    assert list(map(cluster.get_partition, KEYS)) == [0, 1]
    stores = [await open_partition_store(cluster, partition=index) for index in (0, 1)]
    for store, key in zip(stores, KEYS, strict=True):
        await store.commit([build_change(ScriptedDevice(key), key[1], "reused")])
        await store.outbox.flush()
    labels = [Label("d1", 1), Label("d0", 1), Label("reused", 1)]
    results = await asyncio.gather(
        *(ClusterStore(cluster).submit_labels("cams", labels, 1.0, 100.0) for _ in range(3))
    )
    assert sorted(results) == [["accepted"] * 3, ["duplicate"] * 3, ["duplicate"] * 3]
    assert [await list_matched_ids(store) for store in stores] == [["d1", "reused"], ["d0"]]


async def test_metrics_count_once_across_failovers_lost_replies_and_compactions(
    cluster, monkeypatch
):
    rng, device = random.Random(0), ScriptedDevice(KEYS[0])
    store, reader = await open_partition_store(cluster), ClusterStore(cluster)
    for _ in range(60):
        await store.commit([build_change(device)])
        match rng.randrange(6):
            case 0:
                stale, store = store, await open_partition_store(cluster)
                await store.load(device.key)
                with pytest.raises(FencedError):
                    await stale.outbox.flush()
            case 1:
                lose_next_reply(monkeypatch, cluster.metrics, "increment")
                with pytest.raises(StoreUnavailableError):
                    await store.outbox.flush()
                if rng.random() < 0.5:
                    store = await open_partition_store(cluster)
                    await store.load(device.key)
            case 2:
                await store.expire_predictions(1.0)
            case 3:
                await store.prune(1e12, 0)
            case 4:
                await reader.list_metrics("cams", 0, 1, 5)
    await store.expire_predictions(1.0)
    assert await reader.list_metrics("cams", 0, 1, 5) == {0: {"commits": [60.0]}}
    assert (await cluster.metrics.get_state()).messages == 2


async def test_a_write_that_nats_stored_twice_counts_once(cluster, monkeypatch):
    """In a cluster, NATS 2.9 does that with a retry that overlaps the first attempt."""

    def duplicate_writes(stream):
        async def write_twice(subject, data, _expected_sequence):
            await stream.publish(subject, data)
            return await stream.publish(subject, data)

        monkeypatch.setattr(stream, "compare_and_swap", write_twice)

    duplicate_writes(cluster.state)
    duplicate_writes(cluster.metrics)
    device, store = ScriptedDevice(KEYS[0]), await open_partition_store(cluster)
    for _ in range(3):
        await store.commit([build_change(device)])
    assert await device.check(await open_partition_store(cluster)) == device.entries
    assert await count_commits(cluster) == 3


async def test_a_replaced_workers_late_commit_is_counted(cluster):
    stale = await open_partition_store(cluster, "old")
    await stale.lock.renew()
    store = await open_partition_store(cluster, "new")
    stale.lock.extend_validity(float("inf"))
    await stale.commit([build_change(ScriptedDevice(KEYS[0]), "p")])
    for _ in range(2):
        await store.load(KEYS[0])
    await store.outbox.flush()
    assert await count_commits(cluster) == 1
    assert await store.submit_labels("cams", [Label("p", 1)], 1.0, 100.0) == ["accepted"]


async def test_large_values_round_trip_and_expired_entries_are_deleted(cluster):
    store, record = await open_partition_store(cluster), random.Random(0).randbytes(2_500_000)
    device = ScriptedDevice(KEYS[0])
    await store.commit([build_change(device, "p", record=record)])
    await store.submit_labels("cams", [Label("p", 1)], 1.0, 100.0)
    assert [each.record for each in await ClusterStore(cluster).list_matched_labels(5)] == [record]
    await store.commit([build_change(device, applied_labels=["p"])])
    for body in (record, record[::-1], b"small"):
        assert await store.put_document("config", body)
        assert (await store.get_document("config")).body == body

    await store.expire_predictions(101.0 + EXPIRED_RETENTION_SECONDS)
    await store.prune(1e12, 0)
    await device.check(store)
    for stream in (cluster.labels, cluster.documents, cluster.state):
        assert (await stream.get_state()).bytes < 10_000


async def test_a_served_store_maintains_itself_and_skips_labels_applied_before(
    cluster, monkeypatch
):
    device, previous = ScriptedDevice(KEYS[0]), await open_partition_store(cluster)
    await previous.commit([build_change(device, "p1", "p2")])
    await previous.submit_labels("cams", [Label("p1", 1), Label("p2", 1)], 1.0, 100.0)
    await previous.commit([build_change(device, applied_labels=["p1"])])

    store = await open_partition_store(cluster, store_class=ServedStore)
    assert await list_matched_ids(store) == []
    await store.submit_labels("cams", [], 1.0, 100.0)  # synchronizes, as the worker does
    assert await list_matched_ids(store) == ["p2"]
    await store.load(device.key)
    await store.commit([build_change(device, applied_labels=["p2"])])
    assert await list_matched_ids(store) == []

    monkeypatch.setattr(served_store, "_PRUNE_INTERVAL_SECONDS", 0.01)
    await store.prune(1e12, 0)
    maintenance = asyncio.create_task(store.run_maintenance())
    async with asyncio.timeout(60):
        while (await cluster.state.get_state()).messages > 3:  # the layout, the app, one record
            await asyncio.sleep(0.02)
    maintenance.cancel()
    await store.outbox.flush()
    assert len(await device.check(store)) == 1 and await count_commits(cluster) == 3
