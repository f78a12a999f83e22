"""Hosting devices, a real broker and a real engine."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

from armful import AsyncDevice, Device
from tests.harness.devices import get_arm_name, serve_steps
from tests.harness.live import Engine
from tests.harness.processes import find_free_port, wait_until

ONNX_EXAMPLE = Path(__file__).parents[2] / "examples" / "onnx_cameras.py"


async def test_an_async_device_with_async_callbacks(mosquitto, engine):
    loaded = set()

    async def load(arm):
        loaded.add(arm.name)
        assert len(loaded) <= 2
        return arm.name.upper()

    async def unload(arm, model):
        loaded.remove(model.lower())

    async with AsyncDevice("cams", "a", broker=mosquitto.url, load=load, unload=unload) as device:
        for _ in range(200):
            assert await device.fresh(60)
            pick = device.pick()
            assert pick.model == pick.arm.upper() and set(pick.models) == loaded
            device.report(pick, 0.5)
    status = (await asyncio.to_thread(engine.read_devices))["a"]
    assert (status["steps"], status["loss"], status["refused"]) == (200, 100, 0)
    assert status["switches"] > 2 and not loaded


def test_each_pick_counts_once_through_outages_reboots_and_a_lost_spool(
    mosquitto, engine, tmp_path
):
    def create_device(**options):
        return Device("cams", "d", load=get_arm_name, **{"broker": mosquitto.url} | options)

    with create_device() as device:
        assert device.fresh(60)
        serve_steps(device, 2)
        assert device.flush(60)
    with create_device(spool=tmp_path / "empty") as device:
        assert device.fresh(60)
        serve_steps(device, 2)  # the same decision and offsets again
    with create_device() as device:
        assert device.fresh(60) and device.flush(60)
        engine.kill()
        mosquitto.kill()
        serve_steps(device, 496)
        arms, ticket = set(device.decision.arms), device.pick().ticket
        wait_until(lambda: not device.online)
    with create_device(broker=f"mqtt://127.0.0.1:{find_free_port()}") as device:
        wait_until(lambda: (pick := device.pick()) and set(pick.models) == arms)
        assert device.report(ticket, 1.0) and not device.report(ticket, 1.0)
    with create_device() as device:
        device.report(ticket, 1.0)  # this process cannot know that it is a duplicate
        engine.start(wait=False)
        mosquitto.start()
        assert device.flush(60)
    status = engine.read_devices()["d"]
    assert (status["steps"], status["loss"], status["missing"]) == (501, 126, 0)


def test_an_arm_that_cannot_load_is_replaced_and_status_shows_the_cause(mosquitto, tmp_path):
    def load(arm):
        if arm.name != "good":
            raise ValueError("unsupported operator")
        return arm.uri, arm.sha256

    good = f'{{ name = "good", uri = "s3://models/good.onnx", sha256 = "{"f" * 64}" }}'
    config = f'[apps.cams]\narms = ["bad", {good}]\ncapacity = 1\npolicy = "fixed"'
    with Engine(tmp_path, mosquitto.url, config) as engine:
        with Device("cams", "d", broker=mosquitto.url, load=load) as device:
            assert device.ready(60)
            assert device.pick().model == ("s3://models/good.onnx", "f" * 64)
        status = engine.read_devices()["d"]
    assert (status["switches"], status["hosted"]) == (1, ["good"])
    assert "unsupported operator" in str(status)


def test_the_onnx_example_serves_within_each_memory_budget(mosquitto, tmp_path):
    def run_example(command):
        options = ["--port", port, "--broker", mosquitto.url, "--steps", "300"]
        arguments = [sys.executable, ONNX_EXAMPLE, command, tmp_path / "models", *options]
        return subprocess.check_output(arguments, text=True, timeout=300)

    port = str(find_free_port())
    run_example("build")
    with Engine(tmp_path, mosquitto.url, (tmp_path / "models/armful.toml").read_text()) as engine:
        results = re.findall(r"(\w+) \((\S+) MB\) read (\d+) of 300", run_example("serve"))
        records = engine.read_devices()
    assert len(results) == 3
    for name, memory_mb, correct_count in results:
        record = records[name]
        assert (record["steps"], record["loss"]) == (300, 300 - int(correct_count))
        sizes = [(tmp_path / f"models/{arm}.onnx").stat().st_size for arm in record["hosted"]]
        assert "tiny" in record["hosted"] and sum(sizes) <= float(memory_mb) * 2**20
        assert int(correct_count) > 190
