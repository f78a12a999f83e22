"""Swaps, budgets, the fallback arm, and callbacks that fail."""

import asyncio
import json
import random
import sys
import threading
import time

import pytest

from armful import AsyncDevice
from armful.adapters.client import load_retries, model_loader
from tests.harness.devices import serve_steps, wait_for_decision
from tests.harness.processes import wait_until, wait_until_async
from tests.harness.scripted_engine import build_decision


class Callbacks:
    """Records calls. Loading the arm "slow" blocks until `may_finish` is set."""

    def __init__(self):
        self.calls, self.may_finish = [], threading.Event()
        self.options = {"load": self.load, "unload": self.unload}

    def load(self, arm):
        self.calls.append(f"+{arm.name}")
        if arm.name == "slow":
            self.may_finish.wait(120)
        if arm.name == "broken":
            raise ValueError("not a model")
        return arm.uri or arm.name

    def unload(self, arm, model):
        self.calls.append(f"-{arm.name}")

    def wait_for(self, call):
        wait_until(lambda: call in self.calls, pause=0.002)


@pytest.fixture
def callbacks():
    callbacks = Callbacks()
    yield callbacks
    callbacks.may_finish.set()


@pytest.fixture
def short_holds(monkeypatch):
    monkeypatch.setattr(model_loader, "_SLOT_HOLD_SECONDS", 0.05)
    monkeypatch.setattr(model_loader, "_SLOT_HOLD_SECONDS_WHILE_WAITING", 0.05)


@pytest.mark.parametrize(
    ("options", "fields", "expected_arm"),
    [
        ({}, {}, None),
        ({}, {"capacity": 2}, "a"),
        ({"spare_slot": True}, {}, "a"),
        ({"spare_slot": True, "memory_mb": 15}, {}, None),
        ({"memory_mb": 15}, {"fallback": "tiny"}, "tiny"),
    ],
)
def test_what_serves_while_a_model_loads(
    scripted, create_device, callbacks, options, fields, expected_arm
):
    fields = fields | {"sizes_mb": {"a": 10, "slow": 10, "tiny": 1}}
    scripted.decide("a", **fields)
    with create_device(**callbacks.options, **options) as device:
        assert device.fresh(60)
        serve_steps(device, 1)
        scripted.decide("slow", **fields)
        callbacks.wait_for("+slow")
        if pick := device.pick():
            device.report(pick, 0.5)
        assert (pick and pick.arm) == expected_arm
        callbacks.may_finish.set()
        assert device.fresh(60)
        serve_steps(device, 1)
        wait_until(lambda: device.flush(60) and "a" not in scripted.get_values("hosted")[-1])
    steps = [(e["decision"], e["offset"], e["served"]) for e in scripted.get_events("losses")]
    assert steps == [(1, 0, "a"), *([(1, 1, expected_arm)] if pick else []), (2, 0, "slow")]
    assert scripted.get_values("loaded") == [["a"], ["slow"]]
    assert scripted.get_values("unserved") == ([] if pick else [1])


def test_a_loaded_shadow_arm_does_not_serve_during_a_swap(scripted, create_device, callbacks):
    scripted.decide("a", "new", shadow=["new"], fallback="tiny")
    with create_device(**callbacks.options) as device:
        assert device.fresh(60)
        scripted.decide("slow", "new", shadow=["new"], fallback="tiny")
        callbacks.wait_for("+slow")
        assert device.pick().arm == "tiny"
        callbacks.may_finish.set()


def test_a_preloaded_model_serves_at_once_is_free_and_then_follows_its_uri(
    scripted, create_device, callbacks
):
    with create_device(**callbacks.options, arms=["day"]) as device:
        serve_steps(device, 1)
        wait_for_decision(device, scripted.decide("day", models=[{"name": "day", "uri": "s3:v1"}]))
        assert callbacks.calls == ["+day"]
        wait_for_decision(device, scripted.decide("day", models=[{"name": "day", "uri": "s3:v2"}]))
        assert device.pick().model == "s3:v2"
    assert scripted.get_values("loaded") == [["day"]]


def test_no_model_is_unloaded_while_any_pick_uses_it(
    scripted, create_device, callbacks, short_holds
):
    scripted.decide("a")
    with create_device(**callbacks.options) as device:
        assert device.fresh(60)
        picks = [device.pick() for _ in range(4)]
        wait_for_decision(device, scripted.decide("b"))  # a pick holds its slot only briefly
        device.report(picks[3], 0.5), device.record(picks[2], 1), picks[1].release()
        assert device.flush(60) and callbacks.calls == ["+a", "+b"]
        del picks[0]
        callbacks.wait_for("-a")


def test_a_draining_model_that_is_wanted_again_is_not_loaded_twice(
    scripted, create_device, callbacks, short_holds
):
    scripted.decide("a")
    with create_device(**callbacks.options) as device:
        assert device.fresh(60)
        pick = device.pick()
        wait_for_decision(device, scripted.decide("b"))
        wait_for_decision(device, scripted.decide("a"))
        pick.release()
        callbacks.wait_for("-b")
        assert callbacks.calls == ["+a", "+b", "-b"] and device.pick().arm == "a"


def test_a_held_pick_delays_a_swap_that_would_exceed_the_budget(
    scripted, create_device, callbacks, short_holds, caplog
):
    sizes = {"sizes_mb": {"a": 10, "b": 10}}
    scripted.decide("a", **sizes)
    with create_device(**callbacks.options, memory_mb=15) as device:
        assert device.fresh(60)
        pick = device.pick()
        scripted.decide("b", **sizes)
        wait_until(lambda: device.decision.id == 2)
        assert not device.fresh() and "pick.release()" in caplog.text
        assert callbacks.calls == ["+a"]
        pick.release()
        wait_until(device.fresh)
        assert callbacks.calls == ["+a", "-a", "+b"]


def test_a_decision_above_the_budget_is_not_loaded(scripted, create_device, callbacks, caplog):
    scripted.decide("a", "b", sizes_mb={"a": 10, "b": 10})
    with create_device(**callbacks.options, memory_mb=15) as device:
        wait_until(lambda: scripted.get_values("failed"))
        assert callbacks.calls == ["+a"] and device.pick().arm == "a"
    assert "does not fit in memory_mb=15" in caplog.text


def test_a_hanging_load_times_out_and_the_old_model_returns(scripted, create_device, callbacks):
    scripted.decide("a")
    with create_device(**callbacks.options, load_timeout=0.5) as device:
        assert device.fresh(60)
        scripted.decide("slow")
        assert wait_until(lambda: scripted.get_values("failed"))[0] == ["slow"]
        assert wait_until(device.pick).arm == "a"
        wait_until(lambda: any("load_timeout=0.5" in text for text in scripted.get_values("fault")))
        wait_for_decision(device, scripted.decide("b"))
        callbacks.may_finish.set()
        callbacks.wait_for("-slow")
    assert scripted.get_values("loaded") == [["a"], ["b"]]


def test_a_hanging_load_does_not_block_a_later_decision(
    scripted, create_device, callbacks, short_holds
):
    scripted.decide("slow")
    with create_device(**callbacks.options) as device:
        callbacks.wait_for("+slow")
        wait_for_decision(device, scripted.decide("b"))
        callbacks.may_finish.set()


async def exit_async(arm):
    sys.exit("no model file")


@pytest.mark.parametrize("load", [lambda arm: sys.exit("no model file"), exit_async])
def test_a_load_that_exits_is_a_failed_load(scripted, create_device, load, caplog):
    scripted.decide("a")
    with create_device(load=load):
        assert wait_until(lambda: scripted.get_values("failed"))[0] == ["a"]
    assert "SystemExit: no model file" in caplog.text


def test_an_async_load_that_blocks_does_not_stall_the_connection(
    scripted, create_device, callbacks
):
    async def load(arm):
        return callbacks.load(arm)

    scripted.decide("a", "slow")
    with create_device(load=load) as device:
        callbacks.wait_for("+slow")
        serve_steps(device, 3)
        assert device.flush(60)
        callbacks.may_finish.set()


def test_a_transient_failure_is_retried_and_excludes_no_arm(scripted, create_device, monkeypatch):
    monkeypatch.setattr(load_retries, "_TRANSIENT_GRACE_SECONDS", 600)
    attempt_times = []

    def load(arm):
        attempt_times.append(time.monotonic())
        if len(attempt_times) < 3:
            raise ConnectionError("the model store is down")

    scripted.decide("a")
    with create_device(load=load) as device:
        assert device.fresh(60)
    assert attempt_times[2] - attempt_times[0] >= 0.75 and not scripted.get_events("failed")


def test_ready_does_not_wait_for_a_fallback_arm_that_cannot_load(
    scripted, create_device, callbacks
):
    scripted.decide("a", fallback="broken")
    with create_device(**callbacks.options) as device:
        assert device.ready(60) and device.pick().arm == "a"
    assert scripted.get_values("failed")[0] == ["broken"]


def test_a_pick_made_as_its_model_starts_draining_keeps_it_loaded(
    scripted, create_device, callbacks, short_holds
):
    scripted.decide("a")
    with create_device(**callbacks.options) as device:
        assert device.fresh(60)
        picks, controller = [], device._controller
        handle_models_changed = controller.handle_models_changed

        def pick_first(*arguments):  # as another thread can, before the controller is told
            picks.append(device.pick())
            handle_models_changed(*arguments)

        controller.handle_models_changed = pick_first
        wait_for_decision(device, scripted.decide("b"))
        del controller.handle_models_changed
        assert picks[0].arm == "a" and "-a" not in callbacks.calls
        picks.clear()
        callbacks.wait_for("-a")


@pytest.mark.parametrize("seed", range(6))
async def test_random_swaps_keep_the_budget_the_fallback_and_every_model_in_use(
    seed, unreachable_url
):
    rng = random.Random(seed)
    sizes = {"tiny": 1, **{f"m{index}": rng.randint(1, 9) for index in range(6)}}
    memory_mb, capacity, spare_slot = rng.randint(10, 20), rng.randint(1, 3), rng.random() < 0.5
    resident, outstanding, violations = [], [], []

    async def load(arm):
        resident.append(arm.name)
        if sum(map(sizes.get, resident)) > memory_mb or len(resident) > capacity + spare_slot + 1:
            violations.append(list(resident))
        for _ in range(rng.randrange(20)):
            await asyncio.sleep(0)
        return arm.name

    async def unload(arm, model):
        violations.extend(model for pick in outstanding if model in pick.models)
        await asyncio.sleep(0)
        resident.remove(model)

    def send_decision(decision_id):
        arms = []
        for arm in rng.sample(sorted(sizes), capacity):
            if sum(map(sizes.get, {*arms, arm, "tiny"})) <= memory_mb:
                arms.append(arm)
        fields = {"capacity": capacity, "fallback": "tiny", "sizes_mb": sizes}
        decision = build_decision(decision_id, arms, **fields)
        device._runtime.handle_decision(json.dumps(decision).encode(), retained=False)
        return {*arms, "tiny"}

    options = {"load": load, "unload": unload, "memory_mb": memory_mb, "spare_slot": spare_slot}
    async with AsyncDevice("cams", "d", broker=unreachable_url, **options) as device:
        expected = send_decision(1)
        assert await device.ready(60)
        for step in range(2, 3000):
            if rng.random() < 0.03:
                expected = send_decision(step)
            outstanding.append(device.pick())
            assert set(outstanding[-1].models) <= set(resident)
            while len(outstanding) > rng.randrange(6):
                device.report(outstanding.pop(rng.randrange(len(outstanding))), 0.5)
            await asyncio.sleep(0)
        outstanding.clear()
        await wait_until_async(lambda: sorted(resident) == sorted(expected))
    assert not violations and not resident
