"""Copying a state into a cluster and back, and opening what the first release stored."""

import gzip
import json
import tarfile
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from armful.adapters.common.health import Health
from armful.adapters.nats.backup import back_up_cluster
from armful.adapters.nats.heartbeats import Heartbeat, delete_heartbeat, write_heartbeat
from armful.adapters.nats.membership import read_cluster_health
from armful.adapters.nats.migration import migrate_state
from armful.adapters.nats.store import ClusterStore
from armful.adapters.sqlite.store import SqliteStore
from armful.engine.ports import Label, OperatorCommand, PendingPrediction, StoreUnavailableError
from armful.engine.protocol.errors import ArmfulError
from tests.harness.cluster import (
    Nats,
    Worker,
    get_error,
    get_output,
    open_partition_store,
    wait_until_balanced,
)
from tests.harness.live import RawMqttDevice
from tests.harness.processes import run_armful, wait_until
from tests.harness.simulated_fleet import SimulatedFleet
from tests.harness.stores import ScriptedDevice

pytestmark = pytest.mark.cluster
NAMES = [f"d{index}" for index in range(12)]
FORMAT_1_SAMPLE = Path(__file__).parents[2] / "formats" / "1-cluster"


def test_a_machine_moves_into_a_cluster_and_back(nats, mosquitto, engine, tmp_path):
    with SimulatedFleet(mosquitto.port, NAMES) as fleet:
        fleet.run(35, batch=1)
    state = ("--state", engine.state)
    assert "engine is running" in get_error(nats.run_armful("migrate", *state))
    assert engine.stop() == 0
    get_output(run_armful("pin", "cams", "d1", "rain", *state))
    history = get_output(run_armful("export", "--history", *state))

    assert "Moved 12 devices" in get_output(nats.run_armful("migrate", *state))
    get_output(nats.run_armful("backup", tmp_path / "copy"))
    assert get_output(run_armful("export", "--history", "--state", tmp_path / "copy")) == history

    with Worker(tmp_path, nats) as worker, SimulatedFleet(nats.mqtt_port, []) as moved_fleet:
        wait_until_balanced(worker)
        moved_fleet.devices = fleet.devices
        moved_fleet.run(70)
        records = nats.read_devices()
    assert records["d1"]["pinned"] == ["rain"]
    assert not moved_fleet.list_mismatches(records) and not moved_fleet.conflicts


def build_change(device, *prediction_ids, **options):
    predictions = [PendingPrediction(each, 100.0, b"r") for each in prediction_ids]
    return replace(
        device.build_change(**options), predictions=predictions, metrics={0: {"n": [1.0]}}
    )


async def test_an_interrupted_migration_can_be_rerun_and_copies_everything_once(
    cluster, tmp_path, monkeypatch
):
    devices = [ScriptedDevice(("cams", name)) for name in NAMES]
    labels = [Label("d0-0", 1), Label("d0-1", 1), Label("early", 1)]

    async def fail(*_):
        raise StoreUnavailableError("interrupted")

    with SqliteStore(tmp_path / "state", serve=True) as source:
        for at in range(8):
            await source.commit(
                [build_change(d, f"{d.key[1]}-{at}", at=at, checkpoint=at == 3) for d in devices]
            )
        await source.submit_labels("cams", labels, 1.0, 100.0)
        await source.commit([replace(devices[0].build_change(8), applied_labels=["d0-0"])])
        await source.put_document("tokens/a", b"hash")
        for name in NAMES[:2]:
            await source.submit_command(OperatorCommand("cams", name, "reset"))

        with monkeypatch.context() as patch, pytest.raises(StoreUnavailableError):
            patch.setattr(ClusterStore, "put_document", fail)  # the last step
            await migrate_state(source, cluster)
        assert "run it again" in (await read_cluster_health(cluster))[0].problems[0]
        assert await migrate_state(source, cluster) == len(NAMES)
        with pytest.raises(ArmfulError, match="already has 12"):
            await migrate_state(source, cluster)
        await source.commit([ScriptedDevice(("cams", "my cam")).build_change()])
        with pytest.raises(ArmfulError, match="white space"):
            await migrate_state(source, cluster)
    assert await read_cluster_health(cluster) == (None, {})

    # The backup must include a commit that its worker has not yet copied from the outbox.
    store = await open_partition_store(cluster, partition=cluster.get_partition(devices[0].key))
    await store.load(devices[0].key)
    await store.commit([build_change(devices[0], "early", at=9)])
    await back_up_cluster(cluster, tmp_path / "copy")
    await store.outbox.flush()

    with SqliteStore(tmp_path / "copy") as copy:
        for target in (ClusterStore(cluster), copy):
            for device in devices:
                assert await device.check(target) == device.entries
            assert [command.device for command in await target.list_commands()] == NAMES[:2]
            assert await target.list_metrics("cams", 0, 1, 5) == {0: {"n": [8 * len(NAMES) + 1]}}
            assert (await target.get_document("tokens/a")).body == b"hash"
            assert {each.label for each in await target.list_matched_labels(9)} == {*labels[1:]}
            outcomes = await target.submit_labels("cams", [labels[0], Label("d1-0", 1)], 2.0, 100.0)
            assert outcomes == ["duplicate", "accepted"]


async def test_format_1_streams_open_whole_and_every_policy_continues(tmp_path):
    """Commit 0a0789e wrote the sample on NATS 2.9. It has a queued pin and a queued event."""
    expected = json.loads((FORMAT_1_SAMPLE / "status.json").read_text())["devices"]
    nats = Nats(tmp_path, partitions=2)
    with tarfile.open(FORMAT_1_SAMPLE / "nats-state.tar.gz") as archive:
        archive.extractall(nats.directory, filter="data")
    with nats:
        status = json.loads(get_output(nats.run_armful("status", "--json")))
        records = {record["device"]: record for record in status["devices"]}
        assert len(records) == len(expected) == 11
        assert all(old.items() <= records[old["device"]].items() for old in expected)
        old_history = gzip.decompress((FORMAT_1_SAMPLE / "history.jsonl.gz").read_bytes())
        history = get_output(nats.run_armful("export", "--history"))
        assert len(history.splitlines()) == len(old_history.splitlines())

        config = (FORMAT_1_SAMPLE / "armful.toml").read_text()
        async with nats.open() as cluster:
            await write_heartbeat(cluster.control, Heartbeat("old", Health(time.time() + 999, [])))
            with pytest.raises(StoreUnavailableError, match="earlier Armful release"):
                async with nats.open(create=True):
                    pass
            await delete_heartbeat(cluster.control, "old")
        with Worker(tmp_path, nats, config=config) as worker:
            wait_until_balanced(worker)
            for old in expected:
                with RawMqttDevice(nats.mqtt_port, old["device"], old["app"]) as device:
                    if old["app"] == "ucb":
                        device.receive("decision", lambda decision: decision["arms"] == ["rain"])
                        continue
                    last = device.send_hello()
                    event = {"seq": 0, "boot": "later", "decision": last["id"], "picks": 10**5}
                    device.send("loss", event)
                    new = device.receive(
                        "decision", lambda each, last=last: each["id"] > last["id"]
                    )
                    assert new["epoch"] == last["epoch"]
            wait_until(lambda: nats.read_devices()["fixed"]["steps"] == 61, pause=0.5)
            assert not any(record["fault"] for record in nats.read_devices().values())
