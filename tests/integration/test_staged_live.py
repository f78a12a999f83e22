"""Staged devices, a real broker and a real engine."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from armful import ArmfulError, AsyncStagedDevice, StagedDevice, replay_staged
from armful.adapters.config.file import read_config
from tests.harness.live import CAMERA_CONFIG, Engine, RawMqttDevice, make_loss_event
from tests.harness.processes import run_armful

EXAMPLE = Path(__file__).parents[2] / "examples" / "cascade.py"
BOTH_KINDS = f"""{CAMERA_CONFIG}
[apps.cascade]
kind = "staged"
policy = "fal"
actions = {{ tiny = 1, small = 3, cloud = 8 }}
stages = 3
budget = 10
cost_weight = 0.02
bins = {{ tiny = 2, small = [0.3, 0.6], start = [12] }}
params = {{ d = 1 }}
"""
LOSSES = {"tiny": 1, "small": 0.5, "cloud": 0}


@pytest.fixture
def engine(tmp_path, mosquitto):
    with Engine(tmp_path, mosquitto.url, BOTH_KINDS) as process:
        yield process


def finish_round(round_):
    for _ in round_:
        round_.saw(0.1)
    return round_


def test_live_equals_replay_through_restarts_beside_a_hosting_app(tmp_path, mosquitto, engine):
    rng, lines, ran = np.random.default_rng(0), [], []
    for _ in range(400):
        tiny, small = rng.random(2).round(3).tolist()
        feedbacks = {"tiny": tiny, "small": small, "cloud": str(rng.choice(["ok", "timeout"]))}
        losses = {"tiny": float(tiny < 0.4), "small": float(small < 0.3), "cloud": 0.25}
        line = {f"{action}.feedback": feedback for action, feedback in feedbacks.items()}
        line |= {f"{action}.loss": loss for action, loss in losses.items()}
        lines.append({"start": int(rng.integers(24)), **line})
    trace = tmp_path / "trace.jsonl"
    trace.write_text("".join(json.dumps(line) + "\n" for line in lines))

    for part in (lines[:5], lines[5:]):  # partway through the first lease's quotas
        with StagedDevice("cascade", "d1", broker=mosquitto.url) as device:
            for line in part:
                assert device.fresh(60)
                round_ = device.begin(line["start"])
                for action in round_:
                    round_.saw(line[f"{action}.feedback"])
                device.report(round_, {action: line[f"{action}.loss"] for action in LOSSES})
                ran.append(list(round_.ran))
            assert device.flush(60)
        if len(part) == 5:
            engine.kill()
            engine.start()
    with RawMqttDevice(mosquitto.port, "cam") as camera:
        camera.send("loss", make_loss_event(0, camera.send_hello()))
        camera.receive("ack")

    app, log = read_config(engine.config).app("cascade"), tmp_path / "log"
    result = replay_staged(trace, app, device="d1", log=log)
    assert ran == [json.loads(line)["actions"] for line in log.read_text().splitlines()]
    assert max(map(len, ran)) > 1
    records = json.loads(run_armful("status", "--state", engine.state, "--json").stdout)["devices"]
    by_app = {each["app"]: each for each in records}
    assert (by_app["cascade"]["steps"], by_app["cams"]["steps"]) == (400, 1)
    assert by_app["cascade"]["cost"] == pytest.approx(result.cost)


def test_a_device_outlives_its_lease_and_labels_outlive_a_reboot(mosquitto, engine):
    with StagedDevice("cascade", "d1", broker=mosquitto.url) as device:
        assert device.ready(60)
        round_ = device.begin()
        with pytest.raises(ArmfulError, match="not over"):
            device.report(round_, LOSSES)
        with pytest.raises(ArmfulError, match=r"Call saw\(\)"):
            list(round_)
        for invalid in (float("nan"), [0.1, 0.9]):
            with pytest.raises(ArmfulError, match="one number"):
                round_.saw(invalid)
        finish_round(round_)
        with pytest.raises(ArmfulError, match="is over"):
            round_.saw(0.5)
        for invalid in ({}, 0.5, dict.fromkeys(LOSSES, 2)):
            with pytest.raises(ArmfulError, match="loss"):
                device.report(round_, invalid)
        rounds = [round_, *(finish_round(device.begin()) for _ in range(3))]
        engine.stop()
        rounds += [finish_round(device.begin()) for _ in range(56)]
        assert device.decision.steps < len(rounds)
    engine.start()
    with StagedDevice("cascade", "d1", broker=mosquitto.url) as device:
        assert device.report(rounds[0].ticket, None)
        assert all(device.report(each.ticket, LOSSES) for each in reversed(rounds[1:]))
        assert not device.report(rounds[1].ticket, LOSSES)
        assert device.flush(60)
    status = engine.read_devices()["d1"]
    assert (status["steps"], status["refused"]) == (59, 0)
    spent = sum({"tiny": 1, "small": 3, "cloud": 8}[a] for each in rounds for a in each.ran)
    loss = sum(LOSSES[each.ran[-1]] for each in rounds[1:])
    assert status["cost"] == pytest.approx(loss + 0.02 * spent)


async def test_an_async_device_and_a_raw_one_follow_a_reload(mosquitto, engine):
    async with AsyncStagedDevice("cascade", "d1", broker=mosquitto.url) as device:
        assert await device.ready(60)
        early = device.begin()
        with RawMqttDevice(mosquitto.port, "d2", "cascade") as raw_device:
            first = raw_device.send_hello()
            stages = [{"action": action, "loss": 0} for action in ("small", "tiny")]
            raw_device.send("loss", {"seq": 0, "decision": first["id"], "stages": stages})
            assert raw_device.receive("error")["code"] == "off_plan"
            engine.reload(BOTH_KINDS.replace("budget = 10", "budget = 2"))
            assert raw_device.receive("decision", lambda d: d["id"] > first["id"])["actions"] == [
                "tiny"
            ]
        device.report(finish_round(early), LOSSES)
        assert await device.flush(60)
        assert finish_round(device.begin()).ran == ("tiny",)
    assert (await asyncio.to_thread(engine.read_devices))["d1"]["steps"] == 1


def test_the_example_runs_live_and_in_replay(tmp_path, mosquitto):
    from examples import cascade

    config, trace = EXAMPLE.with_suffix(".toml"), tmp_path / "digits.csv"
    app = read_config(config).app("cascade")
    models, photos, labels = cascade.prepare_stream(20_000, 0)
    with Engine(tmp_path, mosquitto.url, config.read_text()) as engine:
        command = [sys.executable, EXAMPLE, "--broker", mosquitto.url, "--rounds", "300"]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        live = engine.read_devices()["reader-1"]
    assert f"Read {300 - live['loss']:.0f} of 300" in output
    cascade.write_trace(*cascade.prepare_stream(300, 0), trace)
    assert replay_staged(trace, app, device="reader-1").cost == pytest.approx(live["cost"])

    cascade.write_trace(models, photos, labels, trace)
    errors = {action: np.mean(model.predict(photos) != labels) for action, model in models.items()}
    single_model_costs = [
        error + app.build_problem().price(action) for action, error in errors.items()
    ]
    assert replay_staged(trace, app).cost / 20_000 < min(single_model_costs)
