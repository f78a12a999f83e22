"""How the engine's bus recovers from broker failures, and reports them."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from armful.adapters.common.broker import Broker
from armful.adapters.mqtt import bus as bus_module
from armful.adapters.mqtt.bus import MqttBus
from armful.engine.ports import Message
from tests.harness.live import Mosquitto, RawMqttDevice
from tests.harness.mqtt_proxy import AWS_IOT_CORE, AZURE_EVENT_GRID, Faults, Limits, MqttProxy
from tests.harness.processes import wait_until_async


class Listener:
    saturated = False

    def __init__(self):
        self.messages, self.connect_count = [], 0
        self.receive = self.messages.append

    def connected(self):
        self.connect_count += 1


@pytest.fixture(autouse=True)
def fast_heartbeats(monkeypatch):
    monkeypatch.setattr(bus_module, "HEARTBEAT_SECONDS", 0.1)


@asynccontextmanager
async def start_bus(url, client_id="engine", **settings):
    bus, listener = MqttBus(Broker(url, **settings), client_id), Listener()
    task = asyncio.create_task(bus.run(listener))
    try:
        yield bus, listener
    finally:
        task.cancel()
        await asyncio.wait([task])


@asynccontextmanager
async def run_bus(url, client_id="engine", **settings):
    async with start_bus(url, client_id, **settings) as (bus, listener):
        await wait_until_async(bus.ready.is_set)
        yield bus, listener


def make_decision(payload, device="d1"):
    return Message(f"armful/cams/{device}/decision", payload, retain=True)


async def wait_for_problem(bus, text):
    await wait_until_async(lambda: any(text in problem for problem in bus.get_problems()))


@pytest.mark.parametrize(
    ("fault", "text"), [("reject", "ACL"), ("drop_unacknowledged", "did not acknowledge")]
)
async def test_a_failed_publish_is_reported_and_only_the_latest_is_retried(mosquitto, fault, text):
    faults = Faults(**{fault: 1}, topic_filter=lambda topic: topic.endswith("decision"))
    with MqttProxy(mosquitto.port, faults=faults) as proxy, RawMqttDevice(mosquitto.port) as device:
        async with run_bus(proxy.url) as (bus, listener):
            await bus.publish([make_decision(b"1"), make_decision(b"2")])
            await wait_for_problem(bus, text)
            proxy.faults = Faults()
            assert await asyncio.to_thread(device.receive, "decision") == 2
            await wait_until_async(lambda: not bus.get_problems())
            assert listener.connect_count == 1


@pytest.mark.parametrize("announce", [True, False])
async def test_an_oversized_decision_is_reported_and_blocks_no_other(mosquitto, announce):
    limits = Limits(max_packet_bytes=2000, announce=announce)
    with MqttProxy(mosquitto.port, limits=limits) as proxy, RawMqttDevice(mosquitto.port) as device:
        async with run_bus(proxy.url) as (bus, _):
            while device.received["decision"].empty():  # the engine republishes at each connect
                await bus.publish([make_decision(b"1" * 3000, "d2"), make_decision(b"1")])
                await asyncio.sleep(0.05)
            await wait_for_problem(bus, "3000 bytes on 'armful/cams/d2/decision'")


async def test_a_broker_without_retained_messages_works_in_mqtt_3(mosquitto):
    limits = Limits(retain_available=False, mqtt5=False)
    with MqttProxy(mosquitto.port, limits=limits) as proxy, RawMqttDevice(mosquitto.port) as device:
        async with run_bus(proxy.url) as (bus, _), asyncio.timeout(30):
            while device.received["decision"].empty():
                await bus.publish([make_decision(b"1")])
                await asyncio.sleep(0.05)
        assert proxy.violations["retain_available"] <= 3


async def test_two_engines_report_each_other_until_one_stops(mosquitto):
    async with run_bus(mosquitto.url, "first") as (first, _):
        async with run_bus(mosquitto.url, "second") as (second, _):
            await wait_for_problem(first, "another engine (process")
            await wait_for_problem(second, "another engine (process")
            await second.drain()
        await wait_until_async(lambda: not first.get_problems())


async def test_an_acl_that_silently_blocks_delivery_is_reported(tmp_path):
    (acl := tmp_path / "acl").write_text("topic readwrite sensors/#\n")
    with Mosquitto(tmp_path, f"allow_anonymous true\nacl_file {acl}") as broker:
        async with run_bus(broker.url) as (bus, _):
            await wait_for_problem(bus, "armful/# in the broker's ACL")


async def test_a_broker_that_disconnects_at_each_heartbeat_is_still_served(mosquitto):
    faults = Faults(disconnect=1, topic_filter=lambda topic: topic == "armful/engines")
    with MqttProxy(mosquitto.port, faults=faults) as proxy:
        async with run_bus(proxy.url) as (bus, listener):
            await wait_until_async(lambda: listener.connect_count == 3)
            await asyncio.sleep(0.5)
            assert listener.connect_count == 3 and not bus.get_problems()


async def test_a_saturated_listener_pauses_reading(mosquitto):
    with RawMqttDevice(mosquitto.port) as device:
        async with run_bus(mosquitto.url) as (_, listener):
            listener.saturated = True
            for _ in range(300):
                sent = device.send("loss", b"x" * 50_000)
            await asyncio.to_thread(sent.wait_for_publish)
            await asyncio.sleep(0.5)
            assert len(listener.messages) < 150
            listener.saturated = False
            await wait_until_async(lambda: len(listener.messages) == 300)


@pytest.mark.parametrize(
    ("profile", "limits"), [("aws-iot-core", AWS_IOT_CORE), ("azure-event-grid", AZURE_EVENT_GRID)]
)
async def test_a_connection_pool_stays_within_managed_quotas(mosquitto, profile, limits):
    with (
        MqttProxy(mosquitto.port, limits=limits) as proxy,
        RawMqttDevice(mosquitto.port, "+") as devices,
    ):
        async with run_bus(proxy.url, profile=profile, connections=4) as (bus, listener):
            for index in range(40):
                devices.send("hello", {}, f"d{index}")
            await wait_until_async(lambda: len(listener.messages) == 40)
            await bus.acknowledge(listener.messages)
            expected = [(f"d{index}", number) for number in range(12) for index in range(40)]
            await bus.publish([make_decision(b"%d" % number, name) for name, number in expected])
            actual = await asyncio.to_thread(
                lambda: [devices.receive("decision") for _ in expected]
            )
    assert sorted(actual, key=lambda each: each[0]) == sorted(expected)
    assert len({message.topic for message in listener.messages}) == len(listener.messages) == 40
    assert not proxy.violations


async def test_an_ack_that_is_published_before_the_subscriptions_are_active_is_delivered(mosquitto):
    with RawMqttDevice(mosquitto.port) as device:
        async with start_bus(mosquitto.url) as (bus, _):
            await asyncio.sleep(0)
            assert not bus.ready.is_set()
            await bus.publish([Message("armful/cams/d1/ack", b'{"seq": 7}')])
            assert await asyncio.to_thread(device.receive, "ack") == {"seq": 7}
