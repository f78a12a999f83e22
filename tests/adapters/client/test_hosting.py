"""`pick`, `report` and `record`, against a real broker and a scripted engine."""

import enum
import math
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from armful import ArmfulError, Device
from tests.harness.devices import get_arm_name, serve_steps, wait_for_decision
from tests.harness.processes import wait_until
from tests.harness.scripted_engine import build_decision


def build_rule(*arms, **options):
    return build_decision(0, arms, **options)["serve"]


def test_each_listed_context_has_its_own_scores_also_after_an_offline_reboot(
    scripted, create_device, unreachable_url
):
    tied = {"scores": {"a": 0, "b": 0}}
    scripted.decide("a", "b", **tied, serve_by_context={"night": build_rule("a", "b", **tied)})
    with create_device() as device:
        assert device.fresh(60)
        device.report(device.pick(context="night"), {"a": 1, "b": 0})
        device.report(device.pick(context="unlisted"), {"a": 0, "b": 1})
    with create_device(broker=unreachable_url) as device:
        assert device.fresh(60)
        contexts = ["night", np.str_("night"), enum.StrEnum("Light", "night").night, "", None, "é"]
        assert [device.pick(context=context).arm for context in contexts] == list("bbbaaa")
    assert scripted.get_values("context") == ["night", "unlisted"]


def test_a_shadow_arm_is_scored_and_never_served(scripted, create_device, unreachable_url):
    scripted.decide("a", "new", scores={"a": 5, "new": 0})
    with create_device() as device:
        assert device.fresh(60) and device.pick().arm == "new"
        wait_for_decision(device, scripted.decide("a", "new", shadow=["new"], carry=True, rate=0.0))
        for _ in range(100):
            pick = device.pick()
            assert (pick.arm, set(pick.models)) == ("a", {"a", "new"})
            device.report(pick, {"a": 1, "new": 0})
    with create_device(broker=unreachable_url) as device:
        assert device.fresh(60) and {device.pick().arm for _ in range(50)} == {"a"}


def test_record_sends_a_copy_of_the_predictions_and_returns_the_id(scripted, create_device):
    scripted.decide("a", "b")
    with create_device() as device:
        assert device.fresh(60)
        pick, output = device.pick(context="night"), np.array([0.25, 0.75])
        assert device.record(pick, {"a": output, "b": np.int64(3)}) == pick.ticket
        output[:] = 0
        assert device.record(device.pick(), "cat", prediction_id=np.int64(17)) == "17"
        frame_id = uuid.uuid4()
        assert device.record(device.pick().ticket, {"a": 1}, frame_id) == str(frame_id)
    assert scripted.get_values("prediction_id") == [pick.ticket, "17", str(frame_id)]
    assert scripted.get_values("predictions")[:2] == [{"a": [0.25, 0.75], "b": 3}, {"a": "cat"}]


@pytest.mark.parametrize(
    ("predictions", "prediction_id", "message"),
    [
        ({"b": 1}, None, "served arm, 'a'"),
        ({"a": object()}, None, "JSON values"),
        ({"a": [0.123456] * 20_000}, None, "limit is 100,000"),
        (1, "", "not be empty"),
        (1, "x" * 1025, "at most 1024"),
        (1, 0.5, "text, an integer or a UUID"),
    ],
)
def test_an_invalid_record_is_rejected_and_uses_no_seq(
    create_device, unreachable_url, predictions, prediction_id, message
):
    with create_device(broker=unreachable_url, arms=["a"]) as device:
        assert device.ready(60)
        with pytest.raises(ArmfulError, match=message):
            device.record(device.pick(), predictions, prediction_id)
        device.record(device.pick(), 1)
        assert device._runtime.spool.last_seq == 0


def test_picks_have_distinct_keys_after_a_lost_spool_or_an_outdated_decision(
    scripted, create_device, tmp_path
):
    first = scripted.decide("a")
    for name in ("lost", "new"):
        with create_device(spool=tmp_path / name) as device:
            wait_for_decision(device, first)
            serve_steps(device, 3)
    with create_device(spool=tmp_path / "new") as device:
        wait_for_decision(device, first)
        serve_steps(device, 3)
        second = scripted.decide("a")
        for decision in (second, first, second):
            scripted.decision = decision
            scripted.publish("decision", decision)
            wait_for_decision(device, decision)
            serve_steps(device, 3)
    keys = [(e["decision"], e["origin"], e["offset"]) for e in scripted.get_events("losses")]
    assert len(set(keys)) == len(keys) == 18


def test_a_pick_and_its_ticket_count_once_in_either_order(create_device, unreachable_url):
    with create_device(broker=unreachable_url, arms=["a"]) as device:
        assert device.ready(60)
        first, second, third = (device.pick() for _ in range(3))
        assert device.report(first, 0.5) and not device.report(first, 0.5)
        assert not device.report(first.ticket, 0.5)
        assert device.report(second.ticket, 0.5) and not device.report(second, 0.5)
        ticket = third.ticket
        assert device.report(third, 0.5) and not device.report(ticket, 0.5)


def test_a_clock_step_expires_no_ticket_before_or_after_a_reboot(create_device, unreachable_url):
    real_time = time.time
    slow_clock = mock.patch("time.time", lambda: real_time() - 30 * 86400)
    slow_clock.start()
    with create_device(broker=unreachable_url, arms=["a"]) as device:
        assert device.ready(60)
        tickets = [device.pick().ticket for _ in range(2)]
        slow_clock.stop()
        assert device.report(tickets[0], 0.5)
    with create_device(broker=unreachable_url) as device:
        assert device.report(tickets[1], 0.5)


def test_old_picks_and_tickets_expire_with_a_warning(create_device, unreachable_url, caplog):
    options = {"broker": unreachable_url, "arms": ["a"], "ticket_lifetime": 0.05}
    with create_device(**options) as device:
        assert device.ready(60)
        pick, ticket = device.pick(), device.pick().ticket
        time.sleep(0.1)
        assert not device.report(pick, 0.5) and not device.report(ticket, 0.5)
    with create_device(**options) as device:
        assert not device.report(ticket, 0.5)
    assert "ticket_lifetime=0.05" in caplog.text


def test_score_all_gets_the_input_as_it_was_at_the_pick(scripted, create_device):
    frame, lock, may_score = np.zeros(1), threading.Lock(), threading.Event()

    def score_all(item):
        may_score.wait(60)
        return {"a": item[0][0], "b": item[1][0]}

    scripted.decide("a", full_feedback_at=[0, 1, 2])
    with create_device(score_all=score_all) as device:
        assert device.fresh(60)
        for value in (0.25, 0.5, 0.75):
            frame[0] = value
            device.pick((frame, memoryview(frame), lock))  # a lock cannot be copied
        may_score.set()
        assert device.flush(60)
    assert scripted.get_values("losses") == [{"a": x, "b": x} for x in (0.25, 0.5, 0.75)]


@pytest.mark.parametrize("misbehave", [sys.exit, lambda: time.sleep(3600)])
def test_a_score_all_that_exits_or_hangs_skips_one_feedback(scripted, create_device, misbehave):
    scripted.decide("a", full_feedback_at=[0, 1])
    with create_device(score_all=lambda losses: losses or misbehave(), load_timeout=0.5) as device:
        assert device.fresh(60)
        device.pick(None), device.pick({"a": 0.5})
        assert device.flush(60)
    assert scripted.get_values("losses") == [{"a": 0.5}]


def test_unserved_arms_are_scored_on_a_sample(scripted, create_device):
    scripted.decide("a", "b")
    with create_device(score_unserved=0.2) as device:
        assert device.fresh(60)
        counts = Counter(tuple(device.pick().models) for _ in range(2000))
    assert counts.keys() == {("a",), ("a", "b")} and 300 < counts["a", "b"] < 500
    assert scripted.get_values("picks")[-1] == 2000


def test_reports_from_many_threads_are_all_delivered(scripted, create_device):
    scripted.decide("a", "b")
    with create_device() as device:
        assert device.fresh(60)
        threads = [threading.Thread(target=serve_steps, args=(device, 5000)) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert device.flush(60)
    assert sorted(scripted.get_values("offset")) == list(range(20_000))


def test_the_hello_describes_the_device(scripted, create_device):
    with create_device(group="outdoor", memory_mb=16, tags="gpu", arms=["day"]):
        hello = wait_until(lambda: scripted.hellos)[0]
    expected = {"group": "outdoor", "memory_mb": 16, "tags": ["gpu"], "arms": ["day"]}
    assert hello.items() >= expected.items() and hello["instance"]


def test_invalid_picks_and_reports_are_rejected(create_device, unreachable_url):
    device = create_device(broker=unreachable_url, arms=["a"])
    with pytest.raises(ArmfulError, match="not open"):
        device.pick()
    with device:
        assert device.ready(60) and not device.fresh(0.01)
        for context in (3, "x" * 65, "\ud800"):
            with pytest.raises(ArmfulError, match="context must be"):
                device.pick(context=context)
        pick = device.pick()
        invalid = [(float("nan"), "is nan"), ({"b": 0.5}, "served arm, 'a'"), (None, "one number")]
        for losses, message in [*invalid, ([0.5], "one number"), (np.zeros(2), "one number")]:
            with pytest.raises(ArmfulError, match=message):
                device.report(pick, losses)
        with pytest.raises(ArmfulError, match="ticket"):
            device.report("nonsense", 0.5)
        assert device.report(pick, np.array([3]) != 4)
    with pytest.raises(ArmfulError, match="not open"):
        device.report(pick, 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"device": name}, "device's id") for name in ("", "a/b", "+", "#", "a\0", 1)),
        ({"load": {}}, "load must be a function"),
        ({"memory_mb": "16"}, "memory_mb must be a number"),
        ({"memory_mb": float("nan")}, "memory_mb must be a number"),
        ({"group": 7}, "group must be text"),
        ({"arms": [1]}, "list of names"),
        ({"download_headers": {"Authorization": "secret"}}, "maps origins to headers"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ArmfulError, match=message):
        Device(**{"app": "cams", "device": "d", "load": get_arm_name} | options)


def test_importing_the_client_loads_no_large_package():
    code = "import sys; from armful import Device, StagedDevice; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "paho" in loaded
    assert not loaded & {"numpy", "numba", "rich", "typer", "pyarrow", "structlog", "httpx"}


def test_overdue_picks_pause_while_the_engine_is_online(scripted, create_device, unreachable_url):
    def count_pauses(device, pick_count):
        with (
            mock.patch("armful.adapters.client.pick_pacer.sleep") as sleep,
            mock.patch("armful.adapters.client.pick_pacer.monotonic", lambda: math.inf),
        ):
            assert all(device.pick() for _ in range(pick_count))
        return sleep.call_count

    scripted.decide("a", steps=30)
    with create_device() as device:
        assert device.fresh(60) and device.flush(60)
        assert count_pauses(device, 30) == 0
        assert count_pauses(device, 1 + 16 + 32 + 64) == 4
        assert count_pauses(device, 128 + 256 + 512 + 512) == 4
        wait_for_decision(device, scripted.decide("b", steps=1000))
        assert count_pauses(device, 1000) == 0
    with create_device(broker=unreachable_url) as device:
        assert device.ready(60) and count_pauses(device, 1024) == 0
