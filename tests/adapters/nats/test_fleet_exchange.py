"""Each partition's fleet total is seen once, whichever worker holds the partition."""

import asyncio

import pytest

from armful.adapters.nats.fleet_exchange import FleetBroadcast
from tests.harness.cluster import open_partition_store

pytestmark = pytest.mark.cluster


async def create_exchange(cluster, partition):
    store = await open_partition_store(cluster, partition=partition)
    return FleetBroadcast(cluster.connection).create_exchange(store.lock)


async def test_a_successors_total_replaces_its_predecessors(cluster):
    reader = await create_exchange(cluster, 0)
    predecessor, large_total = await create_exchange(cluster, 1), bytes(3_000_000)

    async def exchange_until(expected, *calls):
        async with asyncio.timeout(60):
            while await reader.exchange({"pool": b"own"}) != expected:
                for exchange, totals in calls:
                    await exchange.exchange(totals)
                await asyncio.sleep(0.01)

    await predecessor.exchange({"pool": b"old"})  # before the reader has subscribed
    await exchange_until({"pool": [b"old"]}, (predecessor, {"pool": b"old"}))
    successor = await create_exchange(cluster, 1)
    calls = (successor, {"pool": large_total}), (predecessor, {"pool": b"stale"})
    await exchange_until({"pool": [large_total]}, *calls)
    await predecessor._broadcast.publish(1, 1, {"pool": b"stale"})
    await (await cluster.connection.get_client()).flush()
    await asyncio.sleep(0.05)
    assert await reader.exchange({"pool": b"own"}) == {"pool": [large_total]}
