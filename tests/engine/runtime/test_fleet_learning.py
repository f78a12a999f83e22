"""Live fleet statistics count each device once, and leave its history reproducible."""

import asyncio

import pytest

from armful.adapters.simulation import history
from armful.engine.metrics import compute_totals, sum_buckets
from armful.engine.runtime import engine
from armful.engine.runtime.device_processor import INACTIVE_SECONDS
from tests.harness.engine import FLEET_STATISTICS, EngineHarness, run_coroutine

LOSSES = {"a": 0.5, "b": 0.25, "c": 0.75, "d": 1.0}


def train_device(harness, device, step_count=10):
    """Return the number of labels that the device has contributed."""
    harness.send_hello(device)
    harness.serve_steps(step_count, LOSSES, device)
    return harness.get_status(device)["steps"]


def get_fleet_label_count(harness):
    """Return the total that a new device receives."""
    harness.send_hello(f"new {len(harness.acknowledged)}")
    statistics = FLEET_STATISTICS[-1]
    return statistics.totals["labels"].sum() if statistics else 0


@pytest.fixture
def harness(tmp_path):
    return EngineHarness(tmp_path / "state", policy="count")


def test_each_label_counts_once_across_restarts_and_evictions(harness):
    expected = train_device(harness, "d1") + train_device(harness, "d2")
    assert get_fleet_label_count(harness) == expected
    harness.restart()
    assert get_fleet_label_count(harness) == expected
    harness.step(seconds=3600)
    own_count = train_device(harness, "d1")
    assert FLEET_STATISTICS[-1].totals["labels"].sum() == harness.get_status("d2")["steps"]
    assert get_fleet_label_count(harness) == own_count + harness.get_status("d2")["steps"]


@pytest.mark.parametrize("command", ["reset", "retire"])
def test_a_reset_or_retired_device_stops_contributing(harness, command):
    train_device(harness, "d1")
    expected = train_device(harness, "d2")
    harness.apply_command(command)
    assert get_fleet_label_count(harness) == expected


def test_an_inactive_device_stops_contributing(harness):
    train_device(harness, "d1")
    harness.step(seconds=INACTIVE_SECONDS + 1)
    assert get_fleet_label_count(harness) == 0


def test_statistics_follow_an_arm_by_name_and_version(harness):
    label_count = train_device(harness, "d1")
    harness.configure(arms=["b", "a"])
    harness.send_hello("d2")
    assert FLEET_STATISTICS[-1].totals["labels"].tolist() == [[0], [label_count]]


def test_fleet_learning_can_be_switched_off(harness):
    train_device(harness, "d1")
    harness.configure(fleet_learning=False)
    assert get_fleet_label_count(harness) == 0 and not harness.get_summary().has_contribution


def test_one_devices_history_replays_without_the_fleet(harness, tmp_path, monkeypatch):
    for _ in range(3):
        train_device(harness, "d1")
        train_device(harness, "d2")
        harness.restart()
    monkeypatch.setattr(history, "find_policy", harness.find_policy)
    path = harness.export_history(tmp_path / "history.jsonl")
    [replay] = history.replay_history(path, None, None).values()
    assert replay.decision_count == harness.get_decision()["id"]
    assert replay.adopted_decision_count == 0


async def test_two_engines_exchange_totals_without_counting_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "_EXCHANGE_INTERVAL_SECONDS", 0.001)
    totals, exchange_counts = [{}, {}], [0, 0]

    class Exchange:
        def __init__(self, index):
            self.index = index

        async def exchange(self, local):
            totals[self.index] = local
            exchange_counts[self.index] += 1
            return {pool: [data] for pool, data in totals[1 - self.index].items()}

    harnesses = [EngineHarness(tmp_path / str(index), policy="count") for index in range(2)]
    for round_index in range(2):
        expected = 0
        for index, harness in enumerate(harnesses):
            harness.restart(exchange=Exchange(index))
            expected += train_device(harness, "d1")
        tasks = [asyncio.create_task(harness.engine.run()) for harness in harnesses]
        while min(exchange_counts) < 5 * (round_index + 1):
            await asyncio.sleep(0)
        for harness in harnesses:
            harness.engine.stop()
        await asyncio.gather(*tasks)
        for harness in harnesses:
            harness.engine._is_stopping = False
            assert get_fleet_label_count(harness) == expected


def test_metric_buckets_sum_to_the_ledgers(tmp_path):
    harness = EngineHarness(tmp_path, policy="auto", default_arm="a")
    for device in ("d1", "d2", "d1"):
        train_device(harness, device, 300)
        harness.step(seconds=5000)
        harness.restart()
    buckets = run_coroutine(harness.store.list_metrics("cams", 0, 2e9, 5))
    totals = compute_totals(sum_buckets(buckets.values()))
    statuses = [harness.get_status(device) for device in ("d1", "d2")]
    assert totals.cost == pytest.approx(sum(status["cost"] for status in statuses))
    assert totals.pick_count == totals.label_count == sum(status["steps"] for status in statuses)
