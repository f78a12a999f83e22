"""The shared MQTT connection, against Mosquitto and the fault proxy."""

import asyncio
import random
import time
import tracemalloc
from contextlib import asynccontextmanager

import pytest

from armful.adapters.common.broker import Broker
from armful.adapters.common.mqtt import MqttConnection
from armful.adapters.common.mqtt.packets import PacketReader, encode_packet
from tests.harness.live import Mosquitto
from tests.harness.mqtt_proxy import QUOTA_EXCEEDED, Faults, Limits, MqttProxy
from tests.harness.processes import find_free_port, wait_until_async


class Recorder:
    def __init__(self):
        self.messages, self.failures, self.results, self.connect_count = [], [], [], 0

    def on_connected(self):
        self.connect_count += 1

    def on_disconnected(self, failure):
        self.failures.append(failure)

    def on_message(self, topic, payload, retained, receipt):
        self.messages.append(payload)

    def on_publish_result(self, topic, payload, failure):
        self.results.append(failure)


@asynccontextmanager
async def connect(url, client_id="client", wait=True, **options):
    recorder = Recorder()
    connection = MqttConnection(Broker(url), client_id, {"t/#": 1}, recorder, **options)
    task = asyncio.create_task(connection.run())
    try:
        await wait_until_async(lambda: recorder.connect_count or not wait)
        yield connection, recorder
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.mark.parametrize("seed", range(20))
def test_packets_are_reassembled_and_truncated_at_any_chunk_boundary(seed):
    rng = random.Random(seed)
    bodies = [rng.randbytes(rng.choice([0, 1, 127, 128, 299, 300, 301, 20000])) for _ in range(30)]
    data, reader, actual = (
        b"".join(encode_packet(48, body) for body in bodies),
        PacketReader(300),
        [],
    )
    while data:
        size = rng.choice([1, 2, 3, 200, 30000])
        actual += [body for _, body in reader.feed(data[:size])]
        data = data[size:]
    assert actual == [body[:300] for body in bodies]


@pytest.mark.parametrize(
    "limits",
    [
        Limits(receive_maximum=3, retain_available=False, max_packet_bytes=500),
        Limits(max_qos=0),
        Limits(mqtt5=False),
    ],
)
async def test_connack_limits_are_respected(mosquitto, limits):
    with MqttProxy(mosquitto.port, limits=limits) as proxy:
        async with connect(proxy.url) as (connection, recorder):
            size = min(connection.get_max_payload_bytes("t/a"), 2000)
            expected = [b"%03d" % index + b"x" * (size - 3) for index in range(100)]
            assert all(connection.publish("t/a", payload, retain=True) for payload in expected)
            await wait_until_async(lambda: len(recorder.messages) == 100)
            assert recorder.messages == expected and not recorder.failures
            assert connection.publish("t/a", b"x" * 501) == (not limits.max_packet_bytes)
        assert not proxy.violations


async def test_websockets_carry_large_messages(tmp_path):
    port = find_free_port()
    settings = f"allow_anonymous true\nlistener {port} 127.0.0.1\nprotocol websockets"
    with Mosquitto(tmp_path, settings):
        async with connect(f"ws://127.0.0.1:{port}/mqtt") as (connection, recorder):
            expected = [random.Random(0).randbytes(size) for size in (0, 10, 300_000, 10)]
            for payload in expected:
                connection.publish("t/a", payload)
            await wait_until_async(lambda: len(recorder.messages) == 4)
    assert recorder.messages == expected


@pytest.mark.parametrize(
    ("faults", "mqtt5", "cause"),
    [
        (Faults(reject_connect=1), True, "credentials"),
        (Faults(reject_connect=1), False, "credentials"),
        (Faults(reject_connect=1, reason_code=QUOTA_EXCEEDED), True, "quota"),
        (Faults(reject_subscribe=1), True, "acl"),
        (Faults(reject_subscribe=1), False, "acl"),
    ],
)
async def test_a_refused_handshake_is_named_and_retried(mosquitto, faults, mqtt5, cause):
    with MqttProxy(mosquitto.port, faults=faults, limits=Limits(mqtt5=mqtt5)) as proxy:
        async with connect(proxy.url, wait=False) as (connection, recorder):
            await wait_until_async(lambda: recorder.failures)
            assert connection.failure.cause == cause and not connection.connected
            proxy.faults = Faults()
            await wait_until_async(lambda: connection.connected)
            assert connection.failure is None


async def test_retries_back_off(mosquitto):
    with MqttProxy(mosquitto.port, faults=Faults(reject_subscribe=1)) as proxy:
        started = time.monotonic()
        async with connect(proxy.url, wait=False) as (_, recorder):
            await wait_until_async(lambda: len(recorder.failures) == 5)
    assert time.monotonic() - started > (0.1 + 0.2 + 0.4 + 0.8) / 2


@pytest.mark.parametrize(
    ("faults", "cause"), [(Faults(reject=1), "acl"), (Faults(drop_unacknowledged=1), "network")]
)
async def test_a_failed_publish_is_reported_and_frees_its_slot(mosquitto, faults, cause):
    with MqttProxy(mosquitto.port, faults=faults) as proxy:
        async with connect(proxy.url) as (connection, recorder):
            connection.publish("t/a", b"1")
            await wait_until_async(lambda: recorder.results)
            assert recorder.results[0].cause == cause and connection.pending_count == 0


@pytest.mark.parametrize("mqtt5", [True, False])
async def test_a_duplicate_client_id_is_named(mosquitto, mqtt5):
    with MqttProxy(mosquitto.port, limits=Limits(mqtt5=mqtt5)) as proxy:
        async with connect(proxy.url) as (first, _), connect(proxy.url):
            await wait_until_async(
                lambda: first.failure and first.failure.cause == "duplicate_client_id"
            )
            assert "'client'" in first.failure.message


async def test_an_unannounced_packet_size_limit_is_named(mosquitto):
    with MqttProxy(mosquitto.port, limits=Limits(max_packet_bytes=4000, announce=False)) as proxy:
        async with connect(proxy.url) as (connection, recorder):
            for count in (1, 2):
                await wait_until_async(lambda: connection.publish("t/a", b"x" * 5000))
                await wait_until_async(lambda count=count: len(recorder.failures) == count)
    assert [failure.cause for failure in recorder.failures] == ["network", "packet_size"]


async def test_an_oversized_message_is_truncated_without_buffering(mosquitto):
    async with connect(mosquitto.url, max_payload_bytes=1000) as (connection, recorder):
        tracemalloc.start()
        try:
            command = f"head -c 40000000 /dev/zero | mosquitto_pub -p {mosquitto.port} -t t/a -s"
            await (await asyncio.create_subprocess_shell(command + " -h 127.0.0.1")).wait()
            await wait_until_async(lambda: recorder.messages)
            connection.publish("t/a", b"next")
            await wait_until_async(lambda: len(recorder.messages) == 2)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert recorder.messages == [bytes(1001), b"next"] and peak_bytes < 4_000_000
