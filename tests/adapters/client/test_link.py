"""Delivery and recovery through a proxy that drops, throttles and limits messages."""

import pytest

from armful import Broker, Device
from armful.adapters.client import flow_control, link
from tests.harness.devices import get_arm_name, serve_steps, wait_for_decision
from tests.harness.mqtt_proxy import Faults, Limits, MqttProxy
from tests.harness.processes import wait_until


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(flow_control, "_MAX_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(link, "_DECISION_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(link, "_compute_hello_delay", lambda _: 0.1)


@pytest.fixture
def create_backlog(create_device, unreachable_url):
    def create(event_count):
        with create_device(broker=unreachable_url, arms=["a", "b"]) as device:
            serve_steps(device, event_count)

    return create


def is_loss_topic(topic):
    return topic.endswith("/loss")


@pytest.mark.parametrize(
    "limits",
    [
        Limits(max_packet_bytes=16384),
        Limits(max_packet_bytes=16384, announce=False),
        Limits(max_packet_bytes=16384, announce=False, drop_oversized=True),
        Limits(max_packet_bytes=2048, announce=False, drop_oversized=True, mqtt5=False),
    ],
    ids=["announced", "disconnects", "drops", "drops-2k"],
)
def test_a_backlog_drains_under_a_packet_limit(
    mosquitto, scripted, create_device, create_backlog, short_timeouts, limits
):
    create_backlog(3000)
    with (
        MqttProxy(mosquitto.port, limits=limits) as proxy,
        create_device(broker=proxy.url) as device,
    ):
        assert device.flush(120) and not device.shed
    assert scripted.get_values("offset") == list(range(3000))
    assert proxy.counts["connections"] <= 6


def test_a_backlog_drains_at_16_kbit_per_second_without_resending(
    mosquitto, scripted, create_device, create_backlog, tmp_path
):
    create_backlog(80)
    backlog_bytes = next(tmp_path.glob("spool/*.jsonl")).stat().st_size
    faults = Faults(bytes_per_second=2000)
    with (
        MqttProxy(mosquitto.port, faults=faults) as proxy,
        create_device(broker=proxy.url) as device,
    ):
        assert device.flush(120)
    assert len(scripted.get_events("losses")) == 80
    assert 8192 < sum(scripted.message_sizes) < 1.5 * backlog_bytes


def test_messages_grow_on_a_fast_link(scripted, create_device, create_backlog):
    create_backlog(10_000)
    with create_device() as device:
        assert device.flush(120)
    assert 30_000 < max(scripted.message_sizes) < 128_000


def test_every_event_and_decision_arrives_through_random_faults(
    mosquitto, scripted, create_device, short_timeouts
):
    faults = Faults(drop=0.15, reject=0.05, disconnect=0.02)
    limits = Limits(retain_available=False)
    with (
        MqttProxy(mosquitto.port, seed=3, faults=faults, limits=limits) as proxy,
        create_device(broker=proxy.url) as device,
    ):
        for _ in range(4):
            wait_for_decision(device, scripted.decide("a", steps=200))
            serve_steps(device, 200)
        assert device.flush(120) and not device.shed
    assert len(scripted.get_events("losses")) == 800


def test_a_lost_decision_is_requested_again_unless_the_device_is_retired(
    scripted, create_device, short_timeouts, caplog
):
    scripted.decide("a", steps=1)
    with create_device() as device:
        assert device.fresh(60) and device.flush(60)
        decision = scripted.decide("b", steps=1, publish=False)
        serve_steps(device, 1)
        wait_for_decision(device, decision)
        scripted.decision = None
        scripted.publish("decision", b"")
        wait_until(lambda: "retired" in caplog.text)
        serve_steps(device, 2)
        assert device.flush(60) and not device._runtime.needs_decision()


@pytest.mark.parametrize("announce", [True, False])
def test_one_oversized_event_is_dropped_and_blocks_no_other(
    mosquitto, scripted, create_device, short_timeouts, announce
):
    limits = Limits(max_packet_bytes=16384, announce=announce, drop_oversized=True)
    with (
        MqttProxy(mosquitto.port, limits=limits) as proxy,
        create_device(broker=proxy.url, arms=["a"]) as device,
    ):
        assert device.ready(60)
        for prediction in ("first", "x" * 20_000, "last"):
            device.record(device.pick(), prediction)
        assert device.flush(120) and device.shed == 1
        wait_until(lambda: any("packet size" in fault for fault in scripted.get_values("fault")))
    assert scripted.get_values("predictions") == [{"a": "first"}, {"a": "last"}]


@pytest.mark.parametrize("fault", ["reject", "drop"])
def test_a_denied_loss_topic_is_named_in_the_hello_and_loses_nothing(
    mosquitto, scripted, create_device, short_timeouts, fault
):
    faults = Faults(**{fault: 1.0}, topic_filter=is_loss_topic)
    with (
        MqttProxy(mosquitto.port, faults=faults) as proxy,
        create_device(broker=proxy.url, arms=["a"]) as device,
    ):
        serve_steps(device, 20)
        wait_until(lambda: any("ACL" in hello["fault"] for hello in scripted.hellos))
        proxy.faults = Faults()
        assert device.flush(120) and not device.shed
    assert len(scripted.get_events("losses")) == 20


def test_a_duplicate_client_id_is_named(mosquitto, create_device, caplog):
    broker = Broker(mosquitto.url, client_id="shared")
    with create_device(broker=broker), Device("cams", "other", broker=broker, load=get_arm_name):
        assert wait_until(lambda: "Duplicate client id" in caplog.text)


def test_a_missing_engine_is_named(create_device, short_timeouts, caplog):
    with create_device() as device:
        assert wait_until(lambda: "no engine answers" in caplog.text)
        assert "ACL" in caplog.text and not device.online


def test_an_invalid_decision_is_reported_and_changes_nothing(scripted, create_device):
    decision = scripted.decide("a")
    with create_device() as device:
        assert device.fresh(60)
        for payload in (
            b"{",
            decision | {"id": 2, "arms": []},
            decision | {"id": 2, "arms": ["b"]},
        ):
            scripted.publish("decision", payload)
        wait_until(lambda: any("score for every arm" in x for x in scripted.get_values("fault")))
        assert (device.decision.id, device.pick().arm) == (1, "a")
    with create_device() as device:
        wait_until(lambda: scripted.get_values("fault")[-1] == "")
