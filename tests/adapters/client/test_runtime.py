"""Opening, closing, forking and the saved state."""

import asyncio
import json
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from armful import ArmfulError, AsyncDevice
from armful.adapters.client import runtime
from tests.harness.devices import get_arm_name, serve_steps
from tests.harness.processes import wait_until

FORMAT_1_SPOOL = Path(__file__).parents[2] / "formats" / "1" / "spool"


def test_a_format_1_spool_and_ticket_still_work(scripted, create_device, tmp_path):
    shutil.copytree(FORMAT_1_SPOOL, tmp_path / "spool")
    lines = next(FORMAT_1_SPOOL.glob("*.jsonl")).read_text().splitlines()
    with create_device() as device:
        assert device.fresh(60) and device.flush(60)
        assert scripted.get_values("losses") == [json.loads(line)["losses"] for line in lines]
        pick = device.pick()
        assert (pick.arm, json.loads(pick.ticket)[:3]) == ("day", ["0b368a8f", 4, 8])
        assert device._controller.selector.get_scores()["day"] == pytest.approx(3.5811559375)
        assert device.report(json.dumps(["0b368a8f", 4, 7, time.time(), "day"]), 0.5)
    assert scripted.get_values("offset")[-1] == 7
    assert not scripted.get_events("loaded")


def test_a_damaged_saved_state_loses_no_event(scripted, create_device, unreachable_url, tmp_path):
    with create_device(broker=unreachable_url, arms=["a"]) as device:
        serve_steps(device, 3)
    (tmp_path / "spool" / "memory.json").write_bytes(b"\0" * 100)
    with create_device() as device:
        assert device.decision is None
    assert len(scripted.get_events("losses")) == 3


def test_closing_just_after_opening_delivers_and_never_hangs(scripted, create_device):
    scripted.decide("a")
    for index in range(20):
        with create_device(arms=["a"]) as device:
            time.sleep(index / 4000)
            assert device.report(json.dumps([None, 0, index, time.time(), "a"]), 0.5)
    assert sorted(scripted.get_values("offset")) == list(range(20))
    with pytest.raises(ArmfulError, match="only once"), device:
        pass


def test_closing_is_bounded_while_the_broker_does_not_respond(create_device, monkeypatch):
    monkeypatch.setattr(runtime, "_CLOSE_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        with create_device(
            broker=f"mqtt://127.0.0.1:{server.getsockname()[1]}", arms=["a"]
        ) as device:
            serve_steps(device, 1)
            waiter = pool.submit(device.fresh)
            wait_until(lambda: device._controller._loader._is_caller_waiting)
        assert waiter.result(60) is False


def test_a_spool_has_one_owner(create_device):
    with create_device(), pytest.raises(ArmfulError, match="Another process"), create_device():
        pass


async def test_a_cancelled_close_releases_the_spool_and_keeps_the_events(mosquitto, tmp_path):
    options = {"broker": mosquitto.url, "load": get_arm_name, "spool": tmp_path / "spool"}
    with pytest.raises(TimeoutError):
        async with (
            asyncio.timeout(None) as timeout,
            AsyncDevice("cams", "d", arms=["a"], **options) as device,
        ):
            assert await device.ready(60) and device.report(device.pick(), 0.5)
            timeout.reschedule(asyncio.get_running_loop().time() + 0.05)
    assert b'"losses"' in next(tmp_path.glob("spool/*.jsonl")).read_bytes()
    async with asyncio.timeout(60):
        device = await AsyncDevice("cams", "d", **options).__aenter__()
    mosquitto.kill()
    await device.__aexit__()


def test_a_forked_child_raises_and_a_hanging_load_does_not_block_exit(scripted, mosquitto):
    code = """
import os, sys, time
from armful import ArmfulError, Device

load = lambda arm: time.sleep(3600 * (arm.name == "hanging"))
with Device("cams", "d", broker=sys.argv[1], load=load) as device:
    device.ready()
    pick = device.pick()
    if not os.fork():
        report, record = lambda: device.report(pick, 1), lambda: device.record(pick, 1)
        for call in (device.pick, device.flush, report, record):
            try:
                call()
            except ArmfulError as error:
                print("fork" in str(error))
        sys.exit()
    os.wait()
    print(device.report(pick, 0.5), device.flush(60))
"""
    scripted.decide("a", "hanging")
    command = [sys.executable, "-c", code, mosquitto.url]
    assert subprocess.check_output(command, text=True, timeout=120).split() == ["True"] * 6
    assert scripted.get_values("losses") == [{"a": 0.5}]


def test_a_full_spool_drops_the_oldest_events_and_counts_them(
    scripted, create_device, unreachable_url, tmp_path
):
    with create_device(broker=unreachable_url, arms=["a"], spool_megabytes=0.05) as device:
        serve_steps(device, 3000)
    assert sum(path.stat().st_size for path in tmp_path.glob("spool/*.jsonl")) < 55_000
    with create_device() as device:
        assert device.flush(60)
    assert scripted.hellos[0]["shed"] == device.shed > 2000
    assert scripted.get_values("offset") == list(range(device.shed, 3000))


def test_a_deleted_segment_is_counted_and_blocks_nothing(scripted, create_device, tmp_path):
    with create_device(arms=["a"], flush_interval=3600) as device:
        serve_steps(device, 1)
        assert device.flush(60)
        serve_steps(device, 5)
        next(tmp_path.glob("spool/*.jsonl")).unlink()
        assert device.flush(60) and device.shed == 5
        serve_steps(device, 2)
    assert scripted.get_values("offset") == [0, 6, 7]
