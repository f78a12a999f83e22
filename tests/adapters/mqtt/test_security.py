"""TLS, credentials and the shipped Mosquitto files, on brokers that the tests start."""

import os
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from armful import Broker, Device
from tests.harness.live import CAMERA_CONFIG, Engine, Mosquitto, RawMqttDevice, make_loss_event
from tests.harness.processes import find_free_port, require_program, run_armful, wait_until

DEPLOY = Path(__file__).parents[3] / "deploy"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certificates")
    command = [require_program("openssl"), "req", "-x509", "-newkey", "ec", "-nodes", "-days", "2"]
    command += ["-pkeyopt", "ec_paramgen_curve:P-256"]
    authority = ["-addext", "keyUsage=keyCertSign"]
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    signed += ["-addext", "subjectAltName=IP:127.0.0.1"]
    for name in ("ca", "other-ca", "broker", "armful-engine", "d1", "d2"):
        identity = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        extra = authority if name.endswith("ca") else signed
        subprocess.run(
            [*command, *identity, *extra], cwd=directory, check=True, capture_output=True
        )
    return directory


@pytest.fixture
def tls_broker(certificates, tmp_path):
    settings = (DEPLOY / "mosquitto.conf").read_text().replace("listener 8883 127.0.0.1", "")
    settings = settings.replace("/etc/mosquitto/certs", str(certificates))
    settings = settings.replace("/var/lib/mosquitto", str(tmp_path))
    with Mosquitto(tmp_path, settings.replace("/etc/mosquitto", str(DEPLOY))) as broker:
        broker.url = broker.url.replace("mqtt", "mqtts")
        yield broker


def get_tls_files(certificates, name, authority="ca"):
    paths = {"ca_file": f"{authority}.pem", "cert_file": f"{name}.pem", "key_file": f"{name}.key"}
    return {key: str(certificates / path) for key, path in paths.items()}


def build_config(**broker):
    return (
        CAMERA_CONFIG
        + "[broker]\n"
        + "".join(f'{key} = "{value}"\n' for key, value in broker.items())
    )


def test_the_acl_keeps_each_device_to_its_own_topics(tls_broker, certificates, tmp_path):
    def as_d2(client):
        client.tls_set(*get_tls_files(certificates, "d2").values())

    config = build_config(**get_tls_files(certificates, "armful-engine"))
    settings = Broker(tls_broker.url, **get_tls_files(certificates, "d1"))
    with (
        Engine(tmp_path, tls_broker.url, config) as engine,
        RawMqttDevice(tls_broker.port, "+", prepare=as_d2) as other_device,
        Device("cams", "d1", broker=settings, load=str) as device,
    ):
        assert device.fresh(60)
        for _ in range(2000):  # enough for messages that span several TLS records
            wait_until(device.pick, pause=0.001)
        device.report(wait_until(device.pick), 0.5)
        assert device.flush(60)
        other_device.send(
            "loss", make_loss_event(0, {"id": 1, "arms": ["day"], "active": "day"}), "d1"
        )
        other_device.send("hello", {}, "d2")
        assert other_device.receive("decision")[0] == "d2"
        assert other_device.received["ack"].empty()
        assert engine.read_devices()["d1"]["steps"] == 1


@pytest.mark.parametrize(("authority", "host"), [("other-ca", "127.0.0.1"), ("ca", "localhost")])
def test_an_unverified_broker_is_not_used(
    tls_broker, certificates, tmp_path, authority, host, caplog
):
    url = tls_broker.url.replace("127.0.0.1", host)
    engine = Engine(
        tmp_path, url, build_config(**get_tls_files(certificates, "armful-engine", authority))
    )
    try:
        engine.start(wait=False).wait_for_output("certificate verify failed")
    finally:
        engine.kill()
    with Device(
        "cams", "d1", broker=Broker(url, **get_tls_files(certificates, "d1", authority)), load=str
    ):
        wait_until(lambda: "certificate verify failed" in caplog.text)
    assert "serving" not in engine.read_output()


def test_passwords_come_from_a_file_or_the_environment_and_are_never_logged(tmp_path, monkeypatch):
    secret, passwords = "s3cret phrase", tmp_path / "passwords"
    passwords.touch(0o600)
    for user in ("engine", "d1"):
        subprocess.run(
            [require_program("mosquitto_passwd"), "-b", passwords, user, secret], check=True
        )
    (tmp_path / "secret.txt").write_text(secret + "\n")
    with Mosquitto(tmp_path, f"password_file {passwords}") as broker:
        environment = {**os.environ, "ARMFUL_PASSWORD": f"not {secret}"}
        engine = Engine(tmp_path, broker.url, build_config(username="engine"), env=environment)
        try:
            engine.start(wait=False).wait_for_output("Not authorized")
        finally:
            engine.kill()
        monkeypatch.setenv("DEVICE_PASSWORD", secret)
        settings = Broker(broker.url, username="d1", password_env="DEVICE_PASSWORD")
        config = build_config(username="engine", password_file="secret.txt")
        with (
            Engine(tmp_path, broker.url, config),
            Device("cams", "d1", broker=settings, load=str) as d,
        ):
            assert d.fresh(60)
    url = "mqtt://engine:s3cret@127.0.0.1"
    refused = run_armful(
        "serve", "--config", engine.config, "--state", engine.state, "--broker", url
    )
    assert "Keep credentials out" in refused.stderr
    assert "s3cret" not in engine.read_output() + refused.stderr + repr(settings)


def test_the_shipped_config_keeps_the_engines_queue_across_a_broker_kill(
    tls_broker, certificates, tmp_path
):
    def use_certificate(client):
        client.tls_set(*get_tls_files(certificates, "d1").values())

    database = tmp_path / "mosquitto.db"
    config = build_config(**get_tls_files(certificates, "armful-engine"))
    with Engine(tmp_path, tls_broker.url, config) as engine:
        with RawMqttDevice(tls_broker.port, prepare=use_certificate) as device:
            event = make_loss_event(0, device.send_hello(), boot="queued-event")
            engine.kill()
            device.send("loss", event).wait_for_publish(60)
        wait_until(lambda: database.exists() and b"queued-event" in database.read_bytes())
        tls_broker.kill()
        tls_broker.start()
        engine.start()
        wait_until(lambda: engine.read_devices()["d1"]["steps"] == 1)


def test_a_missing_client_certificate_is_named(tls_broker, certificates, caplog):
    broker = Broker(tls_broker.url, ca_file=str(certificates / "ca.pem"))
    with Device("cams", "d1", broker=broker, load=str):
        wait_until(lambda: "Check the client certificate" in caplog.text)


def test_the_engine_and_a_device_work_over_secure_websockets(certificates, tmp_path):
    port = find_free_port()
    settings = (
        f"allow_anonymous true\nlistener {port} 127.0.0.1\nprotocol websockets\n"
        f"certfile {certificates}/broker.pem\nkeyfile {certificates}/broker.key"
    )
    broker = Broker(f"wss://127.0.0.1:{port}/mqtt?token=s3cret", ca_file=f"{certificates}/ca.pem")
    with (
        Mosquitto(tmp_path, settings),
        Engine(tmp_path, broker.url, build_config(ca_file=broker.ca_file)) as engine,
        Device("cams", "d1", broker=broker, load=str) as device,
    ):
        for _ in range(1000):
            device.report(wait_until(device.pick, pause=0.001), 0.5)
        assert device.flush(60)
        assert engine.read_devices()["d1"]["steps"] == 1000
    assert "s3cret" not in engine.read_output()


@pytest.mark.parametrize(
    ("broker", "expected"),
    [
        (Broker("mqtts://a1-ats.iot.eu-west-1.amazonaws.com:443"), "x-amzn-mqtt-ca"),
        (Broker("mqtts://broker.example:443"), "mqtt"),
        (Broker("mqtts://broker.example", alpn="custom"), "custom"),
        (Broker("mqtts://broker.example"), None),
        (Broker("wss://broker.example"), None),
    ],
)
def test_alpn_is_negotiated(certificates, broker, expected):
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(certificates / "broker.pem", certificates / "broker.key")
    server.set_alpn_protocols(["x-amzn-mqtt-ca", "mqtt", "custom"])
    client = broker.create_tls_context()
    client.load_verify_locations(certificates / "ca.pem")
    server_socket, client_socket = socket.socketpair()  # the URL's host is never contacted
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(server.wrap_socket, server_socket, server_side=True)
        with client.wrap_socket(client_socket, server_hostname="127.0.0.1") as connection:
            accepted.result().close()
            assert connection.selected_alpn_protocol() == expected
