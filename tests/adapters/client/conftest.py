import pytest

from armful import Device
from tests.harness.devices import get_arm_name
from tests.harness.processes import find_free_port
from tests.harness.scripted_engine import ScriptedEngine


@pytest.fixture
def unreachable_url():
    return f"mqtt://127.0.0.1:{find_free_port()}"


@pytest.fixture
def scripted(mosquitto):
    with ScriptedEngine(mosquitto.port) as engine:
        yield engine


@pytest.fixture
def create_device(mosquitto, tmp_path):
    """Create the device `cams/d`. All of a test's devices share one spool."""

    def create(**options):
        defaults = {"broker": mosquitto.url, "load": get_arm_name, "spool": tmp_path / "spool"}
        return Device("cams", "d", **defaults | options)

    return create
