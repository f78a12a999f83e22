"""`armful serve` as a real process."""

import asyncio
import json
import resource
import subprocess

import numpy as np
import psutil

from armful.adapters.common.health import read_health, read_last_health
from armful.adapters.server.health_registry import HealthRegistry
from armful.adapters.sqlite.store import SqliteStore
from tests.harness.fault_run import run_faults
from tests.harness.live import CAMERA_CONFIG, Engine, RawMqttDevice, fetch_text, make_loss_event
from tests.harness.mqtt_proxy import Faults, MqttProxy
from tests.harness.processes import ARMFUL, find_free_port, run_armful, wait_until
from tests.harness.simulated_fleet import SimulatedFleet


def test_every_ledger_is_exact_after_kills_and_packet_faults(tmp_path):
    fault_counts = dict.fromkeys(["engine", "broker", "device", "drop", "reject", "handshake"], 1)
    result = run_faults(
        tmp_path, device_count=4, step_count=1200, fault_counts=fault_counts, fault_seconds=0.7
    )
    assert (result.reported[:, 0] == 1200).all()
    np.testing.assert_array_equal(result.ledgers, result.reported)


def test_a_client_that_never_resends_loses_nothing_to_engine_kills(mosquitto, engine):
    with RawMqttDevice(mosquitto.port) as device:
        decision = device.send_hello()
        for start in range(0, 2400, 800):
            for seq in range(start, start + 800):
                sent = device.send("loss", make_loss_event(seq, decision))
                if seq == start + 400:
                    device.receive("ack", lambda ack, start=start: ack["seq"] > start)
                    engine.kill()
            sent.wait_for_publish()
            engine.start()
            device.receive("ack", lambda ack, last=start + 799: ack["seq"] == last)
    assert engine.read_devices()["d1"]["loss"] == 600


def test_the_embedded_broker_and_metrics_listen_on_loopback_only(tmp_path):
    port, metrics = find_free_port(), find_free_port()
    with Engine(tmp_path, None, CAMERA_CONFIG, "--port", port, "--metrics", metrics) as engine:
        sockets = psutil.Process(engine.process.pid).net_connections()
        listeners = {tuple(each.laddr) for each in sockets if each.status == "LISTEN"}
        assert listeners == {("127.0.0.1", port), ("127.0.0.1", metrics)}
        with RawMqttDevice(port) as device:
            device.send("loss", make_loss_event(0, device.send_hello()))
            assert device.receive("ack") == {"seq": 0}
            wait_until(
                lambda: 'armful_cost_total{app="cams"} 2.25' in fetch_text(metrics, "/metrics")[1]
            )
            assert fetch_text(metrics, "/health") == (200, "ok\n")
            assert engine.stop() == 0
    assert "Traceback" not in engine.read_output()


def test_the_engine_reconnects_and_restores_retained_decisions(mosquitto, tmp_path):
    port = find_free_port()
    with Engine(tmp_path, mosquitto.url, CAMERA_CONFIG, "--metrics", port) as engine:
        with RawMqttDevice(mosquitto.port) as device:
            decision = device.send_hello()
        mosquitto.kill()
        wait_until(lambda: f"not connected to {mosquitto.url}" in fetch_text(port, "/health")[1])
        mosquitto.start()
        engine.wait_for_output("serving", 2)
        with RawMqttDevice(mosquitto.port) as device:
            assert device.receive("decision") == decision


def test_a_full_disk_stops_the_acks_and_loses_nothing(mosquitto, engine):
    def limit_file_size(size):
        resource.prlimit(engine.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with RawMqttDevice(mosquitto.port) as device:
        decision = device.send_hello()
        limit_file_size(20_000)  # smaller than the database, larger than the log
        device.send("loss", [make_loss_event(seq, decision) for seq in range(5)])
        engine.wait_for_output("nothing is acknowledged")
        device.send("loss", make_loss_event(5, decision))
        wait_until(
            lambda: "nothing can be stored" in run_armful("status", "--state", engine.state).stdout
        )
        assert device.received["ack"].empty()
        limit_file_size(resource.RLIM_INFINITY)
        device.receive("ack", lambda ack: ack["seq"] == 5)
    assert engine.read_devices()["d1"]["steps"] == 6


def test_a_second_engine_on_one_state_directory_is_refused(mosquitto, engine):
    second = run_armful("serve", "--config", engine.config, "--state", engine.state)
    assert second.returncode and "Another engine is using" in second.stderr
    assert f"(process {engine.process.pid})" in run_armful("status", "--state", engine.state).stdout


def test_sigterm_drains_and_a_backup_taken_under_load_serves(mosquitto, engine, tmp_path):
    backup = tmp_path / "backup"
    with SimulatedFleet(mosquitto.port, [f"d{number}" for number in range(20)]) as fleet:
        fleet.run(50)
        backup_process = subprocess.Popen([*ARMFUL, "backup", backup, "--state", engine.state])
        steps = 50
        while backup_process.poll() is None:
            fleet.run(steps := steps + 10)
        assert backup_process.returncode == 0 and engine.stop() == 0
        assert not fleet.list_mismatches(engine.read_devices())
    assert "not running" in run_armful("status", "--state", engine.state).stdout
    copied = json.loads(run_armful("status", "--state", backup, "--json").stdout)["devices"]
    assert len(copied) == 20 and all(50 <= device["steps"] <= steps for device in copied)
    assert "already holds" in run_armful("backup", backup, "--state", engine.state).stderr


def test_reload_applies_a_valid_config_and_refuses_an_invalid_one(mosquitto, engine):
    with (
        RawMqttDevice(mosquitto.port) as device,
        RawMqttDevice(mosquitto.port, "m", "mics") as other,
    ):
        device.send("loss", make_loss_event(0, device.send_hello()))
        engine.reload(CAMERA_CONFIG + "capacity = 1")
        assert "needs a capacity of 2" in engine.read_output()
        wait_until(
            lambda: "reload was refused" in run_armful("status", "--state", engine.state).stdout
        )
        engine.reload(CAMERA_CONFIG + 'capacity = 3\n[apps.mics]\narms = ["x"]')
        assert len(device.receive("decision")["arms"]) == 3
        assert other.send_hello()["arms"] == ["x"]
        engine.reload('[apps.mics]\narms = ["x"]')
        device.send("hello", {})
        assert device.receive("error")["code"] == "unknown_app"
    assert engine.read_devices()["d1"]["steps"] == 1


def test_a_rejected_decision_is_reported_everywhere_and_delivered_later(mosquitto, tmp_path):
    port = find_free_port()
    faults = Faults(reject=1, topic_filter=lambda topic: topic.endswith("decision"))
    with (
        MqttProxy(mosquitto.port, faults=faults) as proxy,
        Engine(tmp_path, proxy.url, CAMERA_CONFIG, "--http", port) as engine,
        RawMqttDevice(mosquitto.port) as device,
    ):
        device.send("hello", {})
        engine.wait_for_output("unhealthy")
        wait_until(lambda: "ACL" in " ".join(read_health(engine.state).problems))
        status_code, body = fetch_text(port, "/health")
        assert status_code == 503 and "Not authorized" in body and "ACL" in body
        assert "ACL" in engine.read_output()
        assert "ACL" in run_armful("status", "--state", engine.state).stdout
        proxy.faults = Faults()
        assert device.receive("decision")["id"] == 1
        wait_until(lambda: fetch_text(port, "/health") == (200, "ok\n"))


async def test_the_last_health_outlasts_the_engine(tmp_path):
    registry = HealthRegistry()
    registry.set_problem("broker", "not connected")
    with SqliteStore(tmp_path, serve=True) as store:
        with registry.run_watchdog(tmp_path):
            task = asyncio.create_task(registry.run(store))
            while not await read_last_health(store):
                await asyncio.sleep(0.05)
            assert read_health(tmp_path).problems == ["not connected"]
            task.cancel()
        assert read_health(tmp_path) is None
        assert (await read_last_health(store)).problems == ["not connected"]
