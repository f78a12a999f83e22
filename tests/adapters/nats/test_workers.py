"""Workers, devices and operator commands as a user runs them, on one NATS node."""

import json
import os
import subprocess
import sys

import httpx
import pytest

from armful import Device
from armful.adapters.nats.routing import get_partition
from tests.harness.cluster import Nats, Worker, get_error, get_output, wait_until_balanced
from tests.harness.live import CAMERA_CONFIG, RawMqttDevice, make_loss_event
from tests.harness.processes import find_free_port, run_armful, wait_until
from tests.harness.simulated_fleet import SimulatedDevice, SimulatedFleet

pytestmark = pytest.mark.cluster
NAMES = [f"d{index}" for index in range(12)]

# Its explanation shows what the engine passed as the other devices' statistics.
COUNTING_POLICY = """
from armful import Decision, Policy

class Counting(Policy):
    def start(self):
        self.total = 0

    def decide(self, now):
        self.total = now.fleet.totals["devices"][0] if now.fleet and now.fleet.totals else 0
        return Decision((0,), steps=1)

    def explain(self):
        return f"others: {self.total:.0f}"

    def observe(self, observation):
        pass

    def get_fleet_statistics(self):
        return {"devices": [1.0]}
"""


def test_workers_share_partitions_release_them_and_apply_commands(nats, tmp_path):
    with Worker(tmp_path, nats, "a") as first, Worker(tmp_path, nats, "b") as second:
        wait_until_balanced(first, second)
        with SimulatedFleet(nats.mqtt_port, NAMES) as fleet:
            fleet.run(40)
            status = json.loads(get_output(nats.run_armful("status", "--json")))
            assert sorted(status["workers"].values()) == [[0], [1]]
            assert first.stop() == 0
            assert "partition released" in first.read_output()
            fleet.run(80)
        assert not fleet.list_mismatches(nats.read_devices()) and not fleet.conflicts

        with RawMqttDevice(nats.mqtt_port, "d3") as device:
            get_output(nats.run_armful("pin", "cams", "d3", "rain"))
            device.receive("decision", lambda decision: decision["arms"] == ["rain"])
            get_output(nats.run_armful("retire", "cams", "d3"))
            device.receive("decision", lambda decision: decision is None)
            device.send("hello", {}, "*")
            second.wait_for_output("as a wildcard")
        assert second.stop() == 0

    history = tmp_path / "history.jsonl"
    get_output(nats.run_armful("export", "--history", "--out", history))
    replay = json.loads(get_output(run_armful("replay", history, "--json")))
    assert replay["steps"] == 80 * len(NAMES)
    status = get_output(nats.run_armful("status"))
    assert "not running" in status and "retired" in status


def test_a_killed_worker_loses_no_event_and_no_label(nats, tmp_path):
    """The raw device never resends, and the labels reach a worker that is then killed."""
    port, config = find_free_port(), CAMERA_CONFIG + 'loss = "absolute"\n'
    environment = os.environ | {"ARMFUL_API_TOKEN": (token := "t" * 40)}

    def post_labels(prediction_ids):
        labels = [{"prediction_id": each, "label": 0.0} for each in prediction_ids]
        url, headers = (
            f"http://127.0.0.1:{port}/api/v1/apps/cams",
            {"Authorization": f"Bearer {token}"},
        )
        return httpx.post(
            f"{url}/labels", json=labels, headers=headers, timeout=60
        ).raise_for_status()

    prediction_ids = [f"frame-{index}" for index in range(40)]
    with (
        Worker(tmp_path, nats, "w", config, "--http", port, env=environment) as worker,
        RawMqttDevice(nats.mqtt_port) as raw_device,
        Device("cams", "d0", broker=nats.mqtt_url, load=str) as device,
    ):
        wait_until_balanced(worker)
        post_labels(prediction_ids[:10])  # before their predictions
        assert device.ready(60)
        for prediction_id in prediction_ids:
            pick = device.pick(None)
            device.record(pick, dict.fromkeys(pick.models, 0.5), prediction_id=prediction_id)
        assert device.flush(60)
        decision = raw_device.send_hello()
        post_labels(prediction_ids[10:30])
        for seq in range(300):
            raw_device.send("loss", make_loss_event(seq, decision))
            if seq == 150:
                raw_device.receive("ack")
                worker.kill()
        worker.start()
        raw_device.receive("ack", lambda ack: ack["seq"] == 299)
        assert post_labels(prediction_ids).json()["counts"]["duplicate"] == 30
        wait_until(lambda: nats.read_devices()["d0"]["steps"] >= 40, pause=0.5)
        assert worker.stop() == 0
    records = nats.read_devices()
    assert (records["d0"]["loss"], records["d1"]["loss"]) == (40 * 0.5, 300 * 0.25)


def test_fleet_statistics_count_each_device_once_across_a_failover(nats, tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING_POLICY)
    config = '[apps.cams]\narms = ["a", "b"]\npolicy = "counting.py:Counting"\n'

    def wait_for_other_device_count(expected_count):
        def is_counted():
            fleet.run(fleet.devices["d0"].ledger["steps"] + 1, batch=1)
            explanations = {record["why"] for record in nats.read_devices().values()}
            return explanations == {f"others: {expected_count}"}

        wait_until(is_counted, timeout=120, pause=0.3)

    with (
        Worker(tmp_path, nats, "a", config) as first,
        Worker(tmp_path, nats, "b", config) as second,
        SimulatedFleet(nats.mqtt_port, NAMES[:5]) as fleet,
    ):
        wait_until_balanced(first, second)
        wait_for_other_device_count(4)
        first.kill()
        fleet.devices["new"] = SimulatedDevice("new")
        wait_for_other_device_count(5)


def test_current_nats_serves_ids_with_dots_and_max_devices_spans_partitions(tmp_path):
    config, name = f"{CAMERA_CONFIG}[service]\nmax_devices = 1\n", "cam.example.org"
    other_name = next(
        each
        for each in NAMES
        if get_partition(("cams", each), 2) != get_partition(("cams", name), 2)
    )
    with (
        Nats(tmp_path, partitions=2, current=True) as nats,
        Worker(tmp_path, nats, config=config) as worker,
    ):
        wait_until_balanced(worker)
        with Device("cams", name, broker=nats.mqtt_url, load=str) as device:
            for _ in range(200):
                assert device.fresh(60)
                pick = device.pick(None)
                device.report(pick, dict.fromkeys(pick.models, 0.5))
            assert device.flush(60)
        assert nats.read_devices()[name]["loss"] == 100
        with RawMqttDevice(nats.mqtt_port, other_name) as other_device:
            other_device.send("hello", {})
            assert other_device.receive("error")["code"] == "too_many_devices"


def test_an_app_name_that_nats_cannot_carry_is_rejected(nats, tmp_path):
    (config := tmp_path / "armful.toml").write_text(CAMERA_CONFIG.replace("cams", '"my cams"'))
    assert "white space" in get_error(nats.run_armful("serve", "--config", config))


def test_a_single_machine_imports_no_cluster_module():
    program = """
import sys
sys.modules["nats"] = None
from armful.adapters.cli import backup, export, main, migrate, pin, serve, status
assert not [name for name in sys.modules if "adapters.nats" in name]
main.main(["status", "--cluster", "nats://127.0.0.1"])
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "`cluster` extra" in get_error(process)
