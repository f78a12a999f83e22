"""The operator commands and the API against a real engine, broker and devices."""

import csv
import io
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from armful import Device
from tests.harness.cluster import Nats, Worker
from tests.harness.live import Engine, RawMqttDevice
from tests.harness.operations import create_client, run_command
from tests.harness.processes import ARMFUL, find_free_port, wait_until
from tests.harness.simulated_fleet import SimulatedFleet

EXAMPLES = Path(__file__).parents[3] / "examples"
CONFIG = '[apps.cams]\narms = ["a", "b", "c"]\npolicy = "ucb"\nloss = "zero_one"\n'
TOKEN = "test-admin-token"


@pytest.fixture(autouse=True)
def admin_token(monkeypatch):
    monkeypatch.setenv("ARMFUL_API_TOKEN", TOKEN)


def record_prediction(device, decision, seq):
    """Send the prediction `p{seq}`, in which every arm predicts 0."""
    event = {"seq": seq, "decision": decision["id"], "served": decision["active"]}
    predictions = dict.fromkeys(decision["arms"], 0)
    device.send("loss", event | {"prediction_id": f"p{seq}", "predictions": predictions})
    device.receive("ack", lambda ack: ack["seq"] == seq)


def send_labels(client, *indices):
    labels = [{"prediction_id": f"p{index}", "label": 1} for index in indices]
    return client.post("/apps/cams/labels", json=labels).json()["counts"]


def wait_for_steps(client, expected):
    wait_until(lambda: client.get("/apps/cams/devices/d1").json()["steps"] >= expected, pause=0.1)
    device = client.get("/apps/cams/devices/d1").json()
    assert (device["steps"], device["loss"]) == (expected, expected)


def test_device_commands_apply_at_once_or_at_the_next_start(mosquitto, engine, capsys):
    def run(command, *arguments):
        return run_command(capsys, command, "cams", *arguments, "--state", engine.state)

    with RawMqttDevice(mosquitto.port) as device:
        assert "not connected yet" in run("pin", "d1", "rain", "--allow-new", "--wait", 60).stdout
        first = device.send_hello()
        assert first["arms"] == ["rain"]
        assert run("release", "d1").code == 0
        device.receive("decision", lambda decision: len(decision["arms"]) == 2)
        assert run("reset", "d1").code == 0
        assert device.receive("decision")["epoch"] != first["epoch"]
        engine.stop()
        assert "d1: stored" in run("retire", "d1").stdout
        engine.start()
        assert device.receive("decision", lambda decision: decision is None) is None


def test_pin_reports_what_the_device_has_loaded(mosquitto, engine, capsys):
    def load_model(arm):
        if arm.name == "rain":
            raise MemoryError(arm.name)
        return arm.name

    state = ["--state", engine.state]
    with Device("cams", "d1", broker=mosquitto.url, load=load_model) as device:
        assert device.ready(60)
        wait_until(lambda: engine.read_devices()["d1"]["hosted"])
        result = run_command(capsys, "pin", "cams", "d1", "day", "--wait", 60, *state)
        assert result.code == 0 and result.stdout.startswith("d1: pinned and loaded")
        result = run_command(capsys, "pin", "cams", "d1", "rain", "--wait", 60, *state)
        assert result.code == 1 and "loading failed; cannot load rain" in result.stdout
        detail = run_command(capsys, "status", "--device", "d1", *state).stdout
        assert "pinned it to rain, but it cannot host that" in detail


def test_labels_and_an_applied_config_survive_a_kill(mosquitto, tmp_path):
    port = find_free_port()
    with (
        Engine(tmp_path, mosquitto.url, CONFIG, "--http", port) as engine,
        create_client(f"http://127.0.0.1:{port}", TOKEN) as client,
        RawMqttDevice(mosquitto.port) as device,
    ):
        decision = device.send_hello()
        record_prediction(device, decision, 0)
        assert client.put("/config", content=CONFIG + "capacity = 3").json()["applied"]
        device.receive("decision", lambda each: len(each["arms"]) == 3)
        assert send_labels(client, 0, 1) == {"accepted": 1, "pending": 1}
        engine.kill()
        engine.start()
        assert send_labels(client, 0, 1) == {"duplicate": 2}
        record_prediction(device, decision, 1)
        wait_for_steps(client, 2)
        assert len(client.get("/apps/cams/devices/d1").json()["arms"]) == 3
        engine.reload(CONFIG + "capacity = 1")
        device.receive("decision", lambda each: len(each["arms"]) == 1)
    assert TOKEN not in engine.read_output() and "Traceback" not in engine.read_output()


@pytest.mark.cluster
def test_any_worker_serves_the_whole_cluster(tmp_path, capsys):
    ports = [find_free_port(), find_free_port()]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    with (
        Nats(tmp_path, partitions=2) as nats,
        Worker(tmp_path, nats, "w0", CONFIG, "--http", ports[0]) as first_worker,
        Worker(tmp_path, nats, "w1", CONFIG, "--http", ports[1]) as second_worker,
        create_client(urls[0], TOKEN) as first,
        create_client(urls[1], TOKEN) as second,
    ):
        for worker in (first_worker, second_worker):
            worker.wait_for_output("partition served")
        with RawMqttDevice(nats.mqtt_port) as device:
            record_prediction(device, device.send_hello(), 0)
            assert "duplicate" not in send_labels(first, 0)
            assert send_labels(second, 0) == {"duplicate": 1}
            wait_for_steps(second, 1)
            assert first.put("/config", content=CONFIG + "capacity = 3").json()["applied"]
            device.receive("decision", lambda each: len(each["arms"]) == 3)
            for worker in (first_worker, second_worker):
                worker.wait_for_output("config applied")
            assert run_command(capsys, "pin", "cams", "d*", "c", "--server", urls[1]).code == 0
            device.receive("decision", lambda each: each["arms"] == ["c"])
        token = first.post("/tokens", json={"name": "ci", "role": "read"}).json()["token"]
        with create_client(urls[1], token) as reader:
            wait_until(lambda: reader.get("/apps/cams/savings").json()["totals"]["label_count"])
            assert reader.get("/apps/cams/series").json()["points"]
            assert len(reader.get("/engine").json()["workers"]) == 2
        assert run_command(capsys, "backup", tmp_path / "copy", "--server", urls[0]).code == 0
    assert "ci " in run_command(capsys, "tokens", "list", "--state", tmp_path / "copy").stdout


def test_unusual_names_stay_text(mosquitto, tmp_path, capsys):
    names = ["aa:bb:cc:00:11:22", "host.example", "'; DROP TABLE log;--", "=1-2", "[red]ü {0}"]
    names += ["..", "a%2Fb?c=d"]
    port, config = find_free_port(), '[apps.cams]\narms = ["=SUM(A1)", "<b>"]\npolicy = "ucb"'
    server = ["--server", f"http://127.0.0.1:{port}"]
    history = tmp_path / "history.jsonl.gz"
    with Engine(tmp_path, mosquitto.url, config, "--http", port) as engine:
        with SimulatedFleet(mosquitto.port, names) as fleet:
            fleet.run(3)
        assert set(engine.read_devices()) == set(names)
        for name in names:
            assert (
                f"{name} of cams" in run_command(capsys, "status", "--device", name, *server).stdout
            )
        rows = list(csv.DictReader(io.StringIO(run_command(capsys, "export", *server).stdout)))
        assert run_command(capsys, "export", "--history", "--out", history, *server).code == 0
    assert len(rows) == len(names) and "'=1-2" in [row["device"] for row in rows]
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    replayed = json.loads(run_command(capsys, "replay", history, "--json").stdout)
    assert replayed["steps"] == 3 * len(names)


def test_watch_redraws_until_interrupted(fleet):
    command = [*ARMFUL, "status", "--watch", "--json", "--state", fleet.directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        for _ in range(2):
            assert len(json.loads(watcher.stdout.readline())["devices"]) == 6
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(60) == 0


def test_the_cloud_labels_example_gets_every_label_counted(mosquitto, tmp_path):
    url = f"http://127.0.0.1:{(port := find_free_port())}"
    config = (EXAMPLES / "cloud_labels.toml").read_text()
    command = [sys.executable, EXAMPLES / "cloud_labels.py", "--frames", "200"]
    with (
        Engine(tmp_path, mosquitto.url, config, "--http", port),
        create_client(url, TOKEN) as client,
    ):
        printed = subprocess.check_output([*command, "--broker", mosquitto.url, "--server", url])
        label_count = int(printed.split()[1])
        wait_until(lambda: client.get("/apps").json()["apps"][0]["steps"] == label_count, pause=0.1)
        report = client.get("/apps/gates/savings").json()
    assert 200 < label_count == report["totals"]["label_count"]
    assert report["totals"]["prediction_count"] == 600
