"""The `Bus` contract, tested on Mosquitto and on NATS."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest

from armful.adapters.common.broker import Broker
from armful.adapters.mqtt.bus import MqttBus
from armful.adapters.nats.bus import PartitionBus
from armful.adapters.nats.partition_lock import PartitionLock
from armful.engine.ports import Message
from armful.engine.protocol.messages import MAX_MESSAGE_BYTES
from tests.harness.cluster import Nats
from tests.harness.live import Mosquitto, RawMqttDevice


class Listener:
    saturated = False

    def __init__(self):
        self.messages, self.connections = asyncio.Queue(), asyncio.Queue()
        self.receive = self.messages.put_nowait

    def connected(self):
        self.connections.put_nowait(True)

    async def receive_distinct(self, count):
        """Return `count` messages with distinct payloads. Any message can be redelivered."""
        received = {}
        while len(received) < count:
            message = await asyncio.wait_for(self.messages.get(), 60)
            received[message.payload] = message
        return list(received.values())

    async def wait_for_connection(self):
        await asyncio.wait_for(self.connections.get(), 60)


@pytest.fixture(params=["mosquitto", pytest.param("nats", marks=pytest.mark.cluster)])
async def broker(request, tmp_path):
    async with AsyncExitStack() as stack:
        if request.param == "mosquitto":
            server = stack.enter_context(Mosquitto(tmp_path))
            yield SimpleNamespace(
                server=server, port=server.port, bus=lambda: MqttBus(Broker(server.url), "engine")
            )
            return
        nats = stack.enter_context(Nats(tmp_path, partitions=1))
        cluster = await stack.enter_async_context(nats.open(create=True))
        lock = PartitionLock(cluster.control, 0, "test")
        yield SimpleNamespace(
            server=nats.nodes[0],
            port=nats.mqtt_port,
            bus=lambda: PartitionBus(cluster, lock, [Broker(nats.mqtt_url)]),
        )


@asynccontextmanager
async def run_bus(broker):
    bus, listener = broker.bus(), Listener()
    task = asyncio.create_task(bus.run(listener))
    try:
        await listener.wait_for_connection()
        yield bus, listener
    finally:
        task.cancel()
        await asyncio.wait([task])


def send_messages(broker, *messages, device="d1"):
    with RawMqttDevice(broker.port, device) as client:
        for leaf, payload in messages:
            client.send(leaf, payload).wait_for_publish(60)


def get_payloads(messages):
    return [message.payload for message in messages]


async def test_only_hellos_and_losses_arrive_in_order_under_the_protocols_topics(broker):
    async with run_bus(broker) as (_, listener):
        sent = [
            ("hello", b"{}"),
            ("ack", b"1"),
            ("other", b"2"),
            ("loss", b"\xff\0"),
            ("loss", b""),
        ]
        await asyncio.to_thread(send_messages, broker, *sent, device="aa:bb-é")
        assert [(each.topic, each.payload) for each in await listener.receive_distinct(3)] == [
            (f"armful/cams/aa:bb-é/{leaf}", payload) for leaf, payload in (sent[0], *sent[3:])
        ]


async def test_a_message_over_the_engines_limit_reaches_it_to_be_answered(broker):
    async with run_bus(broker) as (_, listener):
        await asyncio.to_thread(
            send_messages, broker, ("loss", large := b"x" * (MAX_MESSAGE_BYTES + 1))
        )
        assert get_payloads(await listener.receive_distinct(1)) == [large]


async def test_unacknowledged_and_queued_messages_go_to_the_next_engine(broker):
    numbered = [("loss", b"%d" % number) for number in range(60)]
    async with run_bus(broker) as (bus, listener):
        await asyncio.to_thread(send_messages, broker, *numbered[:50])
        await bus.acknowledge((await listener.receive_distinct(50))[:30])
        # The broker has the acknowledgements once it has confirmed what was sent after them.
        await bus.publish([Message("armful/cams/d1/ack", b"{}")])
        await bus.drain()
    await asyncio.to_thread(send_messages, broker, *numbered[50:])
    async with run_bus(broker) as (_, listener):
        assert sorted(map(int, get_payloads(await listener.receive_distinct(30)))) == list(
            range(30, 60)
        )


async def test_replies_arrive_in_order_and_the_last_decision_is_retained(broker):
    def make_decision(device, payload):
        return Message(f"armful/cams/{device}/decision", payload, retain=True)

    async with run_bus(broker) as (bus, _):
        with await asyncio.to_thread(RawMqttDevice, broker.port) as device:
            await bus.publish([make_decision("d1", b"%d" % number) for number in range(50)])
            await bus.publish([make_decision("d2", b"7"), make_decision("d2", b"")])
            await bus.drain()
            assert [device.receive("decision") for _ in range(50)] == list(range(50))
        with await asyncio.to_thread(RawMqttDevice, broker.port, "+") as late:
            await bus.publish([make_decision("d3", b"0")])
            await bus.drain()
            assert [late.receive("decision") for _ in range(2)] == [("d1", 49), ("d3", 0)]


async def test_the_bus_reconnects_and_ignores_old_receipts(broker):
    async with run_bus(broker) as (bus, listener):
        await asyncio.to_thread(send_messages, broker, ("loss", b"before"))
        before = await listener.receive_distinct(1)
        broker.server.kill()
        await asyncio.to_thread(broker.server.start)
        await listener.wait_for_connection()
        await asyncio.to_thread(send_messages, broker, ("loss", b"after"))
        while (actual := get_payloads(await listener.receive_distinct(1))) != [b"after"]:
            assert actual == [b"before"]
        await bus.acknowledge(before)
    async with run_bus(broker) as (_, listener):
        while (actual := get_payloads(await listener.receive_distinct(1))) != [b"after"]:
            assert actual == [b"before"]
