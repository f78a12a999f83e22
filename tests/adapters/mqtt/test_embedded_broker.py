"""The embedded broker, with Mosquitto's command-line clients and paho."""

import socket
import subprocess

import pytest

from tests.harness.live import CAMERA_CONFIG, Engine, RawMqttDevice, make_loss_event
from tests.harness.processes import find_free_port, require_program, wait_until


@pytest.fixture(scope="module")
def port():
    return find_free_port()


@pytest.fixture(scope="module")
def engine(tmp_path_factory, port):
    with Engine(tmp_path_factory.mktemp("engine"), None, CAMERA_CONFIG, "--port", port) as process:
        yield process


@pytest.mark.parametrize(("version", "qos"), [("5", 1), ("5", 2), ("311", 1), ("31", 0)])
def test_each_mqtt_version_gets_a_retained_decision(engine, port, version, qos):
    def run_client(program, leaf, *arguments):
        topic = f"armful/cams/v{version}q{qos}/{leaf}"
        command = [require_program(program), "-h", "127.0.0.1", "-p", port, "-V", version]
        command += ["-q", qos, "-t", topic, *arguments]
        return subprocess.check_output(list(map(str, command)), text=True, timeout=60)

    run_client("mosquitto_pub", "hello", "-m", "{}")
    assert '"arms"' in run_client("mosquitto_sub", "decision", "-C", 1)
    assert run_client("mosquitto_sub", "+", "-C", 1, "-F", "%r") == "1\n"


def test_a_kill_loses_no_event_that_has_a_puback(engine, port):
    with RawMqttDevice(port, "killed") as device:
        decision = device.send_hello()
        sent = [device.send("loss", make_loss_event(seq, decision)) for seq in range(2000)]
        sent[500].wait_for_publish(60)
        engine.kill()
    acknowledged_count = sum(not each.rc and each.is_published() for each in sent)
    assert engine.read_devices()["killed"]["steps"] >= acknowledged_count > 500
    engine.start()


def test_an_oversized_message_is_rejected(engine, port):
    with RawMqttDevice(port, "large") as device:
        device.send("loss", bytes(20 << 20)).wait_for_publish(60)
        assert device.receive("error")["code"] == "too_large"
        assert device.send_hello()["arms"]


@pytest.mark.parametrize(
    "data", [b"GET / HTTP/1.1\r\n\r\n", b"\x10\x02\0\x09", b"\x10" + b"\xff" * 9]
)
def test_a_client_that_does_not_speak_mqtt_is_disconnected(engine, port, data):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(data)
        assert connection.recv(1) == b""
    with RawMqttDevice(port, "next") as device:
        assert wait_until(device.send_hello)
    assert "Traceback" not in engine.read_output()
