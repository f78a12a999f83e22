"""The partition bus during a failover. tests/adapters/mqtt checks it against the `Bus` contract."""

import asyncio
from types import SimpleNamespace

import pytest

from armful.adapters.common.broker import Broker
from armful.adapters.nats import connection
from armful.adapters.nats.bus import PartitionBus
from armful.engine.ports import Message
from tests.harness.cluster import Nats, open_partition_store
from tests.harness.live import RawMqttDevice
from tests.harness.processes import wait_until_async

pytestmark = pytest.mark.cluster
DEVICE = "cam.example.org"


async def test_core_nats_carries_messages_and_the_last_decision_is_retained_afterwards(
    tmp_path, monkeypatch
):
    received, connections = [], []
    listener = SimpleNamespace(
        receive=received.append, connected=lambda: connections.append(True), saturated=False
    )

    def send_hello():
        device.send("hello", {})
        return [message for message in received if message.receipt is None]

    with Nats(tmp_path, partitions=1, current=True) as nats:
        async with nats.open(create=True) as cluster:
            lock = (await open_partition_store(cluster)).lock
            bus = PartitionBus(cluster, lock, [Broker(nats.mqtt_url)])
            task = asyncio.create_task(bus.run(listener))
            await wait_until_async(lambda: connections)
            monkeypatch.setattr(connection, "FAILOVER_SECONDS", 600.0)
            cluster.connection.report_disruption()
            with RawMqttDevice(nats.mqtt_port, DEVICE) as device:
                await wait_until_async(send_hello, pause=0.1)
                assert {message.topic for message in received} == {f"armful/cams/{DEVICE}/hello"}
                await bus.acknowledge(received)
                topic = f"armful/cams/{DEVICE}/decision"
                await bus.publish([Message(topic, b"%d" % index, True) for index in (1, 2)])
                assert [await asyncio.to_thread(device.receive, "decision") for _ in "12"] == [1, 2]

                monkeypatch.setattr(connection, "FAILOVER_SECONDS", 0.0)
                cluster.connection.report_disruption()
                await bus.publish([])
                assert await asyncio.to_thread(device.receive, "decision") == 2
                await bus.drain()
            with RawMqttDevice(nats.mqtt_port, DEVICE) as device:
                assert await asyncio.to_thread(device.receive, "decision") == 2
            task.cancel()
            await asyncio.wait([task])
