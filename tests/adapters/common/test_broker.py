"""Validation of broker settings. No test here opens a connection."""

import pytest

from armful import ArmfulError, Broker
from armful.adapters.common.broker import PROFILES


@pytest.mark.parametrize(
    "url",
    ["localhost", "http://h", "mqtt://", "mqtt://a:b", "mqtt://[", "mqtt://h:0", "mqtt://h/x"],
)
def test_an_invalid_url_gets_an_example(url):
    with pytest.raises(ArmfulError, match="mqtt://HOST:1883"):
        Broker(url).get_address()


@pytest.mark.parametrize(
    ("url", "address", "path"),
    [
        (" MQTTS://Host ", ("host", 8883), None),
        ("ws://host", ("host", 80), "/mqtt"),
        ("wss://host/a b?key=1%20&x=y", ("host", 443), "/a%20b?key=1%20&x=y"),
    ],
)
def test_a_url_gives_the_address_and_websocket_path(url, address, path):
    assert (Broker(url).get_address(), Broker(url).get_websocket_path()) == (address, path)


@pytest.mark.parametrize(
    ("host", "profile"),
    [
        ("a1-ats.iot.eu-west-1.amazonaws.com", "aws-iot-core"),
        ("fleet.westeurope-1.ts.eventgrid.azure.net", "azure-event-grid"),
        ("ec2-1.eu-west-1.compute.amazonaws.com", "standard"),
    ],
)
def test_the_profile_is_detected_from_the_host(host, profile):
    assert Broker(f"mqtts://{host}").get_profile() is PROFILES[profile]


@pytest.mark.parametrize(
    ("broker", "message"),
    [
        (Broker("mqtt://host", ca_file="ca.pem"), "mqtts://"),
        (Broker("mqtts://host", key_file="key.pem"), "needs a cert_file"),
    ],
)
def test_incomplete_tls_settings_are_refused(broker, message):
    with pytest.raises(ArmfulError, match=message):
        broker.create_tls_context()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_password_file_is_read_or_its_encoding_is_named(tmp_path, encoding):
    (path := tmp_path / "password").write_bytes("sé\r\n".encode(encoding))
    broker = Broker("mqtt://host", username="user", password_file=str(path))
    if encoding == "cp1252":
        with pytest.raises(ArmfulError, match="not UTF-8"):
            broker.read_password()
    else:
        assert broker.read_password() == "sé"
