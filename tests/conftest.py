import os

import pytest
from hypothesis import HealthCheck, settings

from tests.harness.live import Engine, Mosquitto

# Tests run in parallel, so more BLAS threads in their subprocesses would only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolate_spools(tmp_path, monkeypatch):
    """Keep devices' default spools out of the user's home."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "spools"))


@pytest.fixture
def mosquitto(tmp_path):
    with Mosquitto(tmp_path) as broker:
        yield broker


@pytest.fixture
def engine(tmp_path, mosquitto):
    """An `armful serve` process for the app `cams`."""
    with Engine(tmp_path, mosquitto.url) as process:
        yield process
