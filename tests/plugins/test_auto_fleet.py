"""`auto` in a fleet: shared learning, contexts, the default arm, rollouts and memory budgets."""

from dataclasses import replace

import numpy as np
import pytest

from armful.engine.hosting.app import Arm, HostingApp
from tests.harness.fleet_scenarios import FleetRun, build_fleet
from tests.harness.policies import Device

pytestmark = pytest.mark.usefixtures("compiled_auto")

RATES = {"a": 0.4, "b": 0.35, "best": 0.15, "c": 0.45, "d": 0.3, "e": 0.5}
SPECIALISTS = {"day": (0.1, 0.5), "night": (0.5, 0.1), "general": (0.3, 0.3), "poor": (0.5, 0.5)}
SPARSE = {"label_rate": 0.1, "label_delay": 24}


def test_a_fleet_costs_less_than_independent_devices():
    traces = build_fleet(RATES, 20, 1000)
    shared, alone = (FleetRun(traces, fleet_learning=flag, **SPARSE) for flag in (True, False))
    assert shared.get_shares(500)["best"] > 0.95
    assert shared.result.cost < 0.9 * alone.result.cost


def test_a_device_follows_its_own_data_where_it_differs():
    traces = build_fleet(RATES, 12, 3000) | build_fleet(RATES | {"best": 0.7}, 1, 3000, 1, "odd")
    run = FleetRun(traces)
    assert run.get_shares(2000, prefix="device")["best"] > 0.95
    odd_shares = run.get_shares(2000, prefix="odd")
    assert odd_shares["best"] < 0.05 and odd_shares["d"] > 0.5


def test_a_new_device_starts_from_its_group():
    swapped = RATES | {"best": 0.5, "e": 0.15}
    traces = build_fleet(RATES, 10, 1000, group="in") | build_fleet(
        swapped, 5, 1000, 1, "x", group="out"
    )
    traces |= build_fleet(swapped, 1, 100, 2, "new", group="out", start_step=800)
    assert FleetRun(traces).get_shares(0, 8, "new")["e"] == 1


def test_one_device_with_inverted_losses_at_a_high_rate_does_not_mislead_the_fleet():
    traces = build_fleet(RATES, 20, 1000)
    inverted = {arm: 1 - rate for arm, rate in RATES.items()}
    traces = {name: replace(t, fleet_steps=100 * np.arange(1000)) for name, t in traces.items()}
    run = FleetRun(traces | build_fleet(inverted, 1, 100_000, 1, "inverted"), **SPARSE)
    assert run.get_shares(500, prefix="device")["best"] > 0.95


def test_contexts_choose_among_specialists_and_a_new_device_starts_with_them():
    traces = build_fleet(SPECIALISTS, 10, 3000) | build_fleet(
        SPECIALISTS, 4, 500, 1, "new", start_step=2000
    )
    run = FleetRun(traces)
    assert run.get_error_rate(prefix="device") < 0.115
    assert min(run.get_shares(prefix="new")[arm] for arm in ("day", "night")) > 0.45


def test_an_irrelevant_context_gets_no_rule_of_its_own():
    run = FleetRun(build_fleet({arm: (rate,) * 4 for arm, rate in RATES.items()}, 8, 2000))
    assert not any(leases[-1].decision.serve_by_context for leases in run.leases.values())


@pytest.mark.parametrize("capacity", [1, 2])
def test_the_default_arm_serves_until_another_is_shown_to_be_better(capacity):
    traces = build_fleet(RATES, 20, 3000)
    run = FleetRun(traces, default_arm="b", capacity=capacity, label_delay=200)
    assert run.get_shares(0, 200)["b"] > 0.85
    assert run.get_shares(2500)["best"] > 0.8
    assert (
        FleetRun(traces, default_arm="best", capacity=capacity, **SPARSE).get_shares()["best"] > 0.9
    )


def run_rollout(new_rate, **settings):
    arms, simulation = ("good", "fair", "poor"), {"observe": settings.pop("observe", "hosted")}
    traces = build_fleet({"good": 0.25, "fair": 0.5, "poor": 0.6, "new": new_rate}, 6, 14_000)
    changes = [(5000, HostingApp(arms=(*arms, "new"), **settings))]
    return FleetRun(
        traces, arms=arms, label_delay=1000, config_changes=changes, **simulation, **settings
    )


@pytest.mark.parametrize("settings", [{}, {"default_arm": "good"}, {"capacity": 3}])
def test_a_broken_new_arm_never_serves_if_it_can_be_scored_in_shadow(settings):
    assert run_rollout(1.0, **settings).get_shares()["new"] == 0


@pytest.mark.parametrize("settings", [{"capacity": 1}, {"observe": "served"}])
def test_otherwise_a_broken_new_arm_serves_only_as_a_canary(settings):
    assert 0 < run_rollout(1.0, **settings).get_shares(5000, 8000)["new"] < 0.02


@pytest.mark.parametrize("settings", [{}, {"capacity": 1}, {"observe": "served"}])
def test_a_better_new_arm_is_adopted(settings):
    assert run_rollout(0.05, **settings).get_shares(12_000)["new"] > 0.8


def test_restoring_an_earlier_version_restores_what_was_learned():
    def build_app(digest):
        return HostingApp(arms=("fair", "poor", Arm("main", sha256=digest * 64)), policy="auto")

    device = Device("auto", build_app("a").arms)
    device.run([0.4, 0.6, 0.1], 3000)
    device.reconfigure(build_app("b"))
    first, *_ = device.run([0.4, 0.6, 1.0], 1000)
    assert dict(zip(first.arms, first.serve.scores, strict=True)) == {0: 0.0, 2: np.inf}
    device.reload()
    device.reconfigure(build_app("a"))
    decision = device.decide()
    assert (decision.arms[0], decision.serve.scores[0]) == (2, 0.0)


@pytest.mark.parametrize("device_count", [1, 10])
@pytest.mark.parametrize("settings", [{"observe": "served"}, {"label_rate": 0.01}])
def test_sparse_and_served_only_labels_teach(device_count, settings):
    step_count = 60_000 // device_count
    run = FleetRun(build_fleet(RATES, device_count, step_count), **settings)
    assert run.get_shares(step_count * 3 // 4)["best"] > 0.85


def test_decisions_do_not_depend_on_the_unit_of_loss():
    traces = build_fleet(SPECIALISTS, 6, 1500)
    small = {device: replace(trace, losses=trace.losses / 128) for device, trace in traces.items()}
    cost = FleetRun(traces, **SPARSE).result.cost
    assert 128 * FleetRun(small, switch_cost=1 / 128, **SPARSE).result.cost == pytest.approx(
        cost, rel=0.02
    )


@pytest.mark.parametrize(("large_rate", "expected"), [(0.2, {"day", "night"}), (0.02, {"large"})])
def test_it_hosts_the_best_set_that_fits(large_rate, expected):
    rates = {"day": (0.1, 0.5), "night": (0.5, 0.1), "large": large_rate}
    arms = (Arm("day", size_mb=4), Arm("night", size_mb=5), Arm("large", size_mb=9))
    shares = FleetRun(build_fleet(rates, 12, 3000), arms=arms, memory_mb=10).get_shares(2000)
    assert sum(shares[arm] for arm in expected) > 0.8


def test_the_fallback_arm_is_hosted_without_a_slot():
    rates = {"day": (0.1, 0.5), "night": (0.5, 0.1), "general": (0.3, 0.3)}
    run = FleetRun(build_fleet(rates, 8, 3000), capacity=1, fallback_arm="night")
    assert run.get_error_rate(2000) < 0.13


def test_the_statistics_are_linear_in_the_arms_beyond_64():
    rates = {f"arm{index}": 0.5 for index in range(200)} | {"best": 0.05}
    assert FleetRun(build_fleet(rates, 30, 1500)).get_shares(1300)["best"] > 0.5
    device = Device("auto", 500)
    device.run(np.linspace(0.1, 0.9, 500), 300)
    assert sum(array.size for array in device.policy.get_fleet_statistics().values()) < 6000
