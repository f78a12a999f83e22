"""Addresses, subject mappings, TLS and users."""

import re
import subprocess

import pytest

from armful.adapters.nats.address import Address
from armful.adapters.nats.cluster import open_cluster
from armful.engine.protocol.errors import ArmfulError
from tests.harness.cluster import Nats, Worker, get_output, wait_until_balanced
from tests.harness.live import RawMqttDevice
from tests.harness.processes import find_free_port, require_program

pytestmark = pytest.mark.cluster


async def get_open_error(url, create=False):
    with pytest.raises(ArmfulError) as error:
        async with open_cluster(Address(url), create=create):
            pass
    return str(error.value)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("nats://me:hunter2@127.0.0.1", "Keep credentials out"),
        ("127.0.0.1:4222", "not an address"),
        (" ", "not an address"),
        ("nats://127.0.0.1,tls://127.0.0.1", "mixes"),
        ("nats://127.0.0.1:{port}, ", "Cannot reach NATS"),
    ],
)
async def test_an_unusable_address_is_explained(url, expected):
    message = await get_open_error(url.format(port=find_free_port()))
    assert expected in message and "hunter2" not in message


async def test_missing_or_changed_mappings_are_explained(nats):
    def edit_routing(old, new):
        path = nats.directory / "routing.conf"
        path.write_text(path.read_text().replace(old, new))
        nats.nodes[0].kill()
        nats.nodes[0].start()

    assert "holds no Armful state" in await get_open_error(nats.url)
    async with nats.open(create=True) as cluster:
        assert cluster.partition_count == 2
    edit_routing("partition(2,", "partition(9,")
    assert re.search("to 9 partitions.* has 2", await get_open_error(nats.url, create=True))
    edit_routing('"armful.', '"other.')
    assert "routing.conf" in await get_open_error(nats.url, create=True)


async def test_tls_is_verified_and_the_password_is_never_shown(nats, tmp_path, monkeypatch):
    command = [require_program("openssl"), "req", "-x509", "-newkey", "ec", "-nodes", "-days", "2"]
    command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-addext", "subjectAltName=IP:127.0.0.1"]
    command += ["-subj", "/CN=node", "-keyout", "node.key", "-out", "node.pem"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    tls = f'tls {{ cert_file: "{tmp_path}/node.pem", key_file: "{tmp_path}/node.key" }}'

    def add_security(text):
        authorization = "authorization { user: worker, password: hunter2 }"
        return re.sub(r"mqtt \{", f"{authorization}\n{tls}\nmqtt {{\n{tls}", text)

    (password_file := tmp_path / "password").write_text("hunter2\n")
    monkeypatch.setenv("ARMFUL_CLUSTER_USERNAME", "worker")
    monkeypatch.setenv("ARMFUL_CLUSTER_PASSWORD_FILE", str(password_file))
    monkeypatch.setenv("ARMFUL_CLUSTER_CA_FILE", str(tmp_path / "node.pem"))
    with Nats(tmp_path / "secure", partitions=1, edit=add_security) as secure:
        secure.url = secure.url.replace("nats:", "tls:")
        secure.mqtt_url = secure.mqtt_url.replace("mqtt:", "mqtts:")
        with Worker(tmp_path, secure) as worker:
            wait_until_balanced(worker)
            output = worker.read_output() + get_output(secure.run_armful("status"))
        assert "does not offer TLS" in await get_open_error(nats.url.replace("nats:", "tls:"))
        password_file.write_text("hunter3")
        output += await get_open_error(secure.url)
        monkeypatch.delenv("ARMFUL_CLUSTER_CA_FILE")
        assert "cannot be verified" in await get_open_error(secure.url)
    assert "credentials" in output and "hunter" not in output


@pytest.mark.parametrize("current", [False, True])
def test_the_sample_users_restrict_a_device_to_its_own_topics(tmp_path, monkeypatch, current):
    monkeypatch.setenv("ARMFUL_CLUSTER_USERNAME", "armful")
    monkeypatch.setenv("ARMFUL_CLUSTER_PASSWORD", "for-workers")
    monkeypatch.setenv("CAM_1_PASSWORD", "for-cam")

    def include_users(text):
        return text.replace("./routing.conf", "./routing.conf\ninclude ./users.conf")

    def set_credentials(client):
        client.username_pw_set("cam-1", "for-cam")

    with (
        Nats(tmp_path, partitions=1, edit=include_users, current=current) as nats,
        Worker(tmp_path, nats) as worker,
    ):
        wait_until_balanced(worker)
        with RawMqttDevice(nats.mqtt_port, "cam-1", prepare=set_credentials) as device:
            device.send("hello", {}, "cam-2")
            assert device.send_hello()["id"] == 1
        assert list(nats.read_devices()) == ["cam-1"]
