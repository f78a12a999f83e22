"""Changes while running: the config, operator commands, caps and limits."""

import json

import pytest

from armful.adapters.simulation.history import replay_history
from armful.engine.protocol.errors import ArmfulError
from armful.engine.runtime.backlog import MAX_DEVICE_MESSAGES
from armful.engine.runtime.limits import Limits
from tests.harness.engine import ARMS, OBSERVED, EngineHarness, run_coroutine
from tests.harness.live import make_loss_event
from tests.harness.processes import run_armful

LOSSES = {"a": 0.6, "b": 0.4, "c": 0.7, "d": 0.8, "new": 0.1}


def test_a_removed_arm_still_counts_and_nothing_stays_pending(tmp_path):
    harness = EngineHarness(tmp_path)
    old = harness.send_hello()
    harness.send(make_loss_event(0, old))
    [new] = harness.configure(arms=["b", "c", "d"])["decision"]
    assert "a" not in new["arms"]
    assert OBSERVED[0].final and OBSERVED[1].previous == [1, 2, 3]
    assert harness.send(make_loss_event(1, old)) == {
        "ack": [{"seq": 1}],
        "decision": [],
        "error": [],
    }
    assert harness.get_status()["steps"] == 2


def test_a_new_best_arm_is_explored_and_hosted(tmp_path):
    harness = EngineHarness(tmp_path, policy="auto")
    harness.send_hello()
    harness.serve_steps(2000, LOSSES)
    harness.configure(arms=["new", *ARMS])
    harness.serve_steps(3000, LOSSES)
    assert "new" in harness.get_decision()["arms"]


def test_costs_apply_from_the_change_on(tmp_path):
    harness = EngineHarness(tmp_path)
    harness.send(make_loss_event(0, harness.send_hello(), 0))
    [decision] = harness.configure(switch_cost=10)["decision"]
    harness.send(make_loss_event(1, decision, 0))
    assert harness.get_status()["cost"] == 2 * 1 + 10


def test_a_changed_model_is_a_new_arm(tmp_path):
    def build_arms(digit):
        return [{"name": "a", "uri": "s3://models/a", "sha256": digit * 64}, "b"]

    harness = EngineHarness(tmp_path, arms=build_arms("1"))
    harness.send(make_loss_event(0, harness.send_hello(), 0))
    [decision] = harness.configure(arms=build_arms("2"))["decision"]
    assert decision["models"] == [build_arms("2")[0]] and OBSERVED[-1].previous == [None, 1]
    harness.send(make_loss_event(1, decision, 0))
    assert harness.get_status()["switches"] == 3


def test_a_config_changed_while_stopped_applies_and_keeps_the_ledger(tmp_path):
    harness = EngineHarness(tmp_path)
    harness.send(make_loss_event(0, harness.send_hello()))
    harness.settings |= {"policy": "ucb", "capacity": 1}
    [decision] = harness.restart()["decision"]
    assert len(decision["arms"]) == 1
    assert (harness.get_status()["policy"], harness.get_status()["cost"]) == ("ucb", 2.25)


def test_a_restart_repeats_the_last_decision(tmp_path):
    harness = EngineHarness(tmp_path)
    assert [harness.send_hello()] == harness.restart()["decision"]


def test_pin_and_release(tmp_path):
    harness = EngineHarness(tmp_path)
    harness.send_hello()
    assert harness.apply_command("pin", "d")["decision"][0]["arms"] == ["d"]
    harness.restart()
    harness.serve_steps(1200, LOSSES)
    assert harness.get_decision()["arms"] == ["d"]
    assert harness.apply_command("release")["decision"][0]["arms"] == ["b", "c"]


def test_reset_restarts_the_policy_and_keeps_the_ledger(tmp_path):
    harness = EngineHarness(tmp_path)
    first = harness.send_hello()
    harness.serve_steps(6, LOSSES)
    [new_decision] = harness.apply_command("reset")["decision"]
    assert new_decision["arms"] == first["arms"] and new_decision["epoch"] != first["epoch"]
    assert harness.get_status()["steps"] == 6


def test_retire_clears_the_retained_decision_until_a_new_hello(tmp_path):
    harness = EngineHarness(tmp_path)
    decision = harness.send_hello()
    assert harness.apply_command("retire")["decision"] == [None] and harness.published[-1].retain
    assert harness.send(make_loss_event(0, decision)) == {
        "ack": [{"seq": 0}],
        "decision": [],
        "error": [],
    }
    assert harness.get_status()["retired"] and harness.get_status()["steps"] == 1
    assert harness.send_hello()["id"] == 2 and not harness.get_status()["retired"]


def test_daily_caps_hold_for_any_policy(tmp_path):
    harness = EngineHarness(
        tmp_path, feedback_cost=1, max_switches_per_day=5, max_feedback_per_day=2
    )
    harness.send_hello(full_feedback=True)
    for day in (1, 2):
        for _ in range(20):
            seq = harness.get_status()["steps"]
            harness.send(
                [make_loss_event(seq + index, harness.get_decision()) for index in range(4)]
            )
        harness.restart()
        decisions = {m.payload for m in harness.published if m.topic.endswith("decision")}
        assert sum(len(json.loads(each)["full_feedback_at"]) for each in decisions) == 2 * day
        assert harness.get_status()["switches"] == 5 * day
        harness.step(seconds=86400)


def test_devices_past_the_limit_are_rejected(tmp_path):
    harness = EngineHarness(tmp_path, Limits(max_devices=2))
    for device in ("one", "two", "three"):
        harness.enqueue("hello", {}, device)
    assert [error["code"] for error in harness.step()["error"]] == ["too_many_devices"]
    harness.restart()
    assert harness.send({}, "three", "hello")["error"] and harness.send_hello("two")


def test_a_flooding_device_does_not_starve_another(tmp_path):
    harness = EngineHarness(tmp_path, params={"steps": 100_000})
    event = make_loss_event(0, harness.send_hello("flood"), padding="x" * 500)
    for seq in range(MAX_DEVICE_MESSAGES + 1):
        harness.enqueue("loss", event | {"seq": seq}, "flood")
    harness.enqueue("hello", {}, "quiet")
    run_coroutine(harness.engine.step())
    assert (
        harness.get_status("quiet")
        and harness.get_status("flood")["steps"] < MAX_DEVICE_MESSAGES / 10
    )
    assert any(b"backlog_full" in message.payload for message in harness.published)


@pytest.mark.parametrize("policy", ["auto", "row"])
def test_an_exported_history_replays_exactly(tmp_path, policy):
    harness = EngineHarness(tmp_path / "state", policy=policy)
    harness.send_hello()
    harness.serve_steps(300, LOSSES)
    harness.apply_command("pin", "c")
    harness.apply_command("release")
    harness.configure(arms=[*ARMS, "new"], switch_cost=3)
    harness.restart()
    harness.send({"seq": 0, "boot": 2, "decision": harness.get_decision()["id"], "picks": 10**4})
    harness.apply_command("reset")
    harness.serve_steps(300, LOSSES)
    path = harness.export_history(tmp_path / "history.jsonl")

    [replay] = replay_history(path, None, None).values()
    assert replay.decision_count == harness.get_decision()["id"]
    assert (
        json.loads(run_armful("replay", path, "--json").stdout)["cost"]
        == harness.get_status()["cost"]
    )
    rejected = run_armful("replay", path, "--policy", "ucb")
    assert rejected.returncode and "only the losses of the arms that were hosted" in rejected.stderr
    path.write_text(path.read_text().replace("0.4", "0.9"))
    with pytest.raises(ArmfulError, match=r"line \d+: the replay departs"):
        replay_history(path, None, None)


@pytest.mark.parametrize(
    "limits", [Limits(history_megabytes=200_000 / 2**20), Limits(history_days=5 / 86400)]
)
def test_pruned_history_stays_small_and_still_replays(tmp_path, limits):
    harness = EngineHarness(tmp_path / "state", limits, policy="auto")
    harness.send_hello()
    for _ in range(40):
        harness.serve_steps(1000, LOSSES)
        harness.step(seconds=3)
    harness.restart()
    path = harness.export_history(tmp_path / "history.jsonl")
    [replay] = replay_history(path, None, None).values()
    assert replay.session.ledger.cost == harness.get_status()["cost"]
    assert path.stat().st_size < 400_000
    assert (harness.state_directory / "armful.db").stat().st_size < 1_000_000


def test_a_policy_resumes_when_an_excluded_arm_returns(tmp_path):
    harness = EngineHarness(tmp_path, policy="row", arms=["tiny", "day"])
    decision = harness.send_hello()
    harness.send({"seq": 0, "decision": decision["id"], "failed": ["day"]})
    assert "needs a capacity of 2" in harness.get_status()["fault"]
    assert harness.get_decision()["arms"] == ["tiny"]
    harness.step(seconds=86400)
    assert len(harness.send_hello()["arms"]) == 2 and not harness.get_status()["fault"]


def test_a_device_can_be_retired_after_its_app_is_removed(tmp_path):
    harness = EngineHarness(tmp_path)
    harness.send_hello()
    harness.engine.configure({}, harness.limits)
    assert harness.apply_command("retire")["decision"] == [None]
    assert harness.get_status()["retired"]
