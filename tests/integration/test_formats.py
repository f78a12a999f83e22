"""Samples of every stored format must keep opening, whole. Never rewrite one: add another.

Each directory in tests/formats holds a state, the `status --json` of it, its exported history, and
the spool of a device that has events still to send. `tests.harness.format_sample` writes one.
"""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from armful import Device
from armful.adapters.common.history import read_history
from armful.adapters.sqlite.store import DATABASE, FORMAT
from armful.engine.runtime.snapshots import restore_session
from tests.harness.live import Engine, RawMqttDevice
from tests.harness.processes import run_armful

FORMATS = Path(__file__).parents[1] / "formats"


def test_the_current_format_has_a_sample():
    assert (FORMATS / str(FORMAT)).is_dir()


@pytest.fixture(params=sorted(FORMATS.glob("[0-9]")), ids=lambda directory: directory.name)
def sample(request, tmp_path):
    copy = shutil.copytree(request.param, tmp_path / "sample")
    (tmp_path / "state").mkdir()
    database = gzip.decompress((copy / f"{DATABASE}.gz").read_bytes())
    (tmp_path / "state" / DATABASE).write_bytes(database)
    return copy


def test_the_state_opens_whole(sample, tmp_path):
    saved_devices = json.loads((sample / "status.json").read_text())["devices"]
    current_devices = json.loads(
        run_armful("status", "--json", "--state", tmp_path / "state").stdout
    )["devices"]
    assert len(current_devices) == len(saved_devices) > 0
    for old, new in zip(saved_devices, current_devices, strict=True):
        assert old.items() <= new.items()


def test_every_policy_and_the_spool_resume(sample, tmp_path, mosquitto):
    saved_devices = json.loads((sample / "status.json").read_text())["devices"]
    with Engine(tmp_path, mosquitto.url, (sample / "armful.toml").read_text()) as engine:
        for saved in saved_devices:
            with RawMqttDevice(mosquitto.port, saved["device"], saved["app"]) as device:
                last = device.send_hello()
                state = {"seq": 0, "boot": "later", "decision": last["id"], "picks": 10**5}
                device.send("loss", state)
                new = device.receive("decision", lambda decision, last=last: decision != last)
                assert (new["id"], new["epoch"]) == (last["id"] + 1, last["epoch"])
        assert not any(device["fault"] for device in engine.read_devices().values())

        before = engine.read_devices()["auto"]["steps"]
        with Device(
            "auto", "auto", broker=mosquitto.url, spool=sample / "spool", load=str
        ) as client:
            assert client.decision and client.flush(60)
        assert engine.read_devices()["auto"]["steps"] == before + 5


def test_the_history_opens_whole(sample):
    saved_devices = json.loads((sample / "status.json").read_text())["devices"]
    lines = [line for _, line in read_history(sample / "history.jsonl.gz")]
    assert [line.ledger.cost for line in lines if line.ledger] == [
        saved["cost"] for saved in saved_devices
    ]
    checkpoints = [line for line in lines if line.kind == "checkpoint"]
    assert all(restore_session(line.entry.payload).device == line.device for line in checkpoints)
    assert len(checkpoints) >= len(saved_devices)
