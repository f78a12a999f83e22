"""What `auto` does for a device, seen from outside."""

import numpy as np
import pytest
from msgspec.structs import replace

from armful.adapters.traces.synthetic import generate_trace
from armful.engine.core.policy import Now
from armful.engine.hosting.app import Arm
from armful.engine.hosting.decision import Decision
from tests.harness import adversarial_traces
from tests.harness.policies import (
    Device,
    Replay,
    build_arm_names,
    build_observation,
    find_most_served_arm,
)

pytestmark = pytest.mark.usefixtures("compiled_auto")

SETTINGS = [
    pytest.param({"capacity": 1}, id="probing"),
    pytest.param({"capacity": 1, "feedback_cost": 1.0}, id="feedback"),
    pytest.param({"capacity": 2}, id="two slots"),
]
MEANS = [0.5, 0.45, 0.6, 0.2, 0.5, 0.7]


def draw_bernoulli_losses(means, steps=20_000, seed=0):
    return 1.0 * (np.random.default_rng(seed).random((steps, len(means))) < means)


def get_served_share(replay, arm, last=5000):
    return np.mean(replay.served[-last:] == arm)


def run_with_missing_labels(device, losses, mask_labels=lambda block, rng: block):
    """Run over `losses`, with NaN put by `mask_labels` wherever the device has no label."""
    rng, decisions = np.random.default_rng(0), []
    while (start := device.step) < len(losses):
        decisions.append(decision := device.decide())
        block = mask_labels(losses[start : start + decision.steps, list(decision.arms)], rng)
        offsets = np.flatnonzero(~np.isnan(block).all(axis=1))
        device.learner.observe(
            build_observation(decision, block[offsets], offsets=offsets, start=start)
        )
    return decisions


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("delay", [0, 24, 2000])
def test_it_settles_on_the_best_arm_however_late_the_labels(settings, delay):
    replay = Replay(draw_bernoulli_losses(MEANS, 40_000), "auto", label_delay=delay, **settings)
    assert get_served_share(replay, 3) > 0.9
    assert replay.ledger.switches < 60


@pytest.mark.parametrize("settings", SETTINGS)
def test_following_drift_beats_every_fixed_arm(settings):
    assert Replay(generate_trace("drifting", 40_000, 6), "auto", **settings).regret < -3000


@pytest.mark.parametrize("settings", SETTINGS)
def test_small_losses_are_learned_as_well_as_large_ones(settings):
    losses = 0.05 * draw_bernoulli_losses(MEANS)
    assert get_served_share(Replay(losses, "auto", switch_cost=0.05, **settings), 3) > 0.9


def test_cheap_feedback_is_requested_and_expensive_feedback_gives_way_to_probing():
    losses = draw_bernoulli_losses(np.linspace(0.2, 0.6, 20))
    cheap, expensive = (
        Replay(losses, "auto", capacity=1, switch_cost=5, feedback_cost=cost).ledger
        for cost in (0.1, 1000)
    )
    assert cheap.feedback_requests > 20
    assert expensive.feedback_requests == 0
    assert expensive.switches > cheap.switches


def test_a_costlier_switch_is_made_less_often():
    trace = generate_trace("drifting", 30_000, 8, period=6000)
    switches = [Replay(trace, "auto", switch_cost=cost).ledger.switches for cost in (0.1, 3, 100)]
    assert switches[0] > switches[1] > switches[2]


@pytest.mark.parametrize("capacity", [1, 2])
def test_an_arm_too_expensive_to_repay_its_switch_is_never_loaded(capacity):
    arms = (Arm("huge", switch_cost=1e6), *build_arm_names(3))
    decisions = Device("auto", arms, capacity=capacity).run([0.3, 0.5, 0.4, 0.5], 50_000)
    assert all(0 not in decision.arms for decision in decisions)
    assert find_most_served_arm(decisions) == 2


def test_arms_already_on_the_device_are_kept_first():
    assert set(Device("auto", 8).learner.decide(Now(0, (5, 2))).arms) == {2, 5}


def test_errors_that_come_in_runs_get_a_short_memory_and_independent_ones_a_long_one():
    runs = Replay(adversarial_traces.build_alternating(20, 20_000)[:, 1:3], "auto")
    assert runs.decisions[-1].serve.decay <= 0.5
    assert runs.ledger.loss < 0.1 * 20_000
    assert Replay(draw_bernoulli_losses([0.4, 0.45]), "auto").decisions[-1].serve.decay >= 0.99


def test_the_serve_rule_allows_for_late_labels():
    # Ten steps late, the latest winner is always the next loser.
    assert (
        Replay(
            adversarial_traces.build_alternating(10, 50_000)[:, 1:3], "auto", label_delay=9
        ).regret
        < 500
    )


def test_the_second_slot_goes_to_the_arm_that_is_right_when_the_leader_is_wrong():
    hard = np.arange(40_000) // 25 % 4 == 0
    losses = np.column_stack([0.8 * hard, 0.8 * hard + 0.02, 0.8 * hard + 0.04, 0.5 * ~hard])
    assert Replay(losses, "auto").hosted[-20_000:, 3].mean() > 0.9


@pytest.mark.parametrize("half_period", [1, 2])
def test_strict_alternation_makes_the_serve_rule_fall_back_on_hedge(half_period):
    replay = Replay(adversarial_traces.build_alternating(half_period, 100_000)[:, 1:3], "auto")
    assert replay.regret < 1000
    if half_period == 1:
        assert replay.decisions[-1].serve.rate < 0.01


@pytest.mark.parametrize(("capacity", "limit"), [(1, 10_000), (2, 4300)])
@pytest.mark.parametrize(
    "name",
    [
        "alternating every 1",
        "alternating every 150",
        "alternating, one constant, 100",
        "reversing every 1000",
        "leader goes bad at 1%",
        "poor arm turns best at 1%",
        "close arm turns best at 40%",
    ],
)
def test_regret_on_an_adversarial_trace_of_a_million_steps(name, capacity, limit):
    losses = adversarial_traces.get_adversarial_traces()[name](10**6, 0)
    assert Replay(losses, "auto", capacity=capacity, feedback_cost=1.0).regret < limit


@pytest.mark.parametrize("capacity", [1, 2])
def test_without_labels_nothing_is_switched_and_leases_grow(capacity):
    device = Device("auto", 8, capacity=capacity)
    decisions = run_with_missing_labels(device, np.full((10**6, 8), np.nan))
    assert len({decision.arms for decision in decisions}) == 1
    assert len(decisions) < 1300
    assert "no labels" in device.policy.explain()


def test_when_labels_stop_during_a_probe_it_goes_back_to_the_leader():
    device = Device("auto", 6, capacity=1)
    while device.step < 30 or "served briefly" not in device.policy.explain():
        device.run(MEANS, 1)
    decisions = run_with_missing_labels(device, np.full((10**6, 6), np.nan))
    assert len(decisions) < 1300
    assert device.policy.explain().endswith("no labels are arriving")
    assert MEANS[decisions[-1].arms[0]] < 0.5


@pytest.mark.parametrize("capacity", [1, 2])
def test_it_learns_from_one_label_in_twenty(capacity):
    def mask_labels(block, rng):
        return np.where(rng.random((len(block), 1)) < 0.05, block, np.nan)

    decisions = run_with_missing_labels(
        Device("auto", 6, capacity=capacity), draw_bernoulli_losses(MEANS, 100_000), mask_labels
    )
    assert find_most_served_arm(decisions[-30:]) == 3


@pytest.mark.parametrize("share", [0.0, 0.1])
def test_it_learns_when_few_or_no_steps_score_every_hosted_arm(share):
    def mask_labels(block, rng):
        served = rng.integers(block.shape[1], size=(len(block), 1)) == np.arange(block.shape[1])
        return np.where(served | (rng.random((len(block), 1)) < share), block, np.nan)

    assert (
        find_most_served_arm(
            run_with_missing_labels(Device("auto", 6), draw_bernoulli_losses(MEANS), mask_labels)[
                -10:
            ]
        )
        == 3
    )


def test_full_feedback_can_be_the_only_source_of_labels():
    device, losses = Device("auto", 4, capacity=1, feedback_cost=1.0), [0.8, 0.8, 0.1, 0.8]
    while (start := device.step) < 50_000:
        decision = device.decide()
        feedback = [losses] * len(decision.full_feedback_at)
        device.learner.observe(build_observation(decision, feedback=feedback, start=start))
    assert decision.arms == (2,)


def test_losses_under_a_pin_teach_it_too():
    device = Device("auto", 6)
    device.learner.observe(build_observation(Decision((4, 1), 500), [[0.9, 0.1]] * 500))
    decision = device.learner.decide(Now(500, (4, 1)))
    assert decision.arms[0] == 1


def test_a_cap_that_refuses_every_switch_does_not_make_leases_short():
    device, losses, step, leases = (
        Device("auto", 8, capacity=1),
        draw_bernoulli_losses([0.5], 1000),
        0,
        0,
    )
    while step < 50_000:
        steps = device.learner.decide(Now(step, (0,))).steps
        device.learner.observe(build_observation(Decision((0,), steps), losses[:steps], start=step))
        step, leases = step + steps, leases + 1
    assert leases < 800


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_new_best_arm_wins_and_the_others_are_not_forgotten(settings):
    device = Device("auto", 5, **settings)
    device.run([0.9, 0.9, 0.3, 0.9, 0.9], 5000)
    device.reconfigure(replace(device.app, arms=("new", *build_arm_names(5)[1:][::-1])))
    decisions = device.run([0.2, 0.9, 0.9, 0.3, 0.9], 3000)
    assert find_most_served_arm(decisions) == 0
    assert {decision.arms[0] for decision in decisions} <= {0, 3}


def test_the_runner_up_takes_over_from_a_removed_leader():
    device = Device("auto", 4, capacity=1, feedback_cost=0.1)
    device.run([0.1, 0.9, 0.3, 0.9], 5000)
    device.reconfigure(replace(device.app, arms=build_arm_names(4)[1:], capacity=2))
    assert device.decide().arms[0] == 1


@pytest.mark.parametrize(
    ("arms", "settings"),
    [
        (1, {}),
        (5, {"capacity": 5}),
        (5, {"capacity": 1, "switch_cost": 0, "feedback_cost": 0}),
        (5, {"capacity": 3, "switch_cost": 0, "feedback_cost": 0}),
        (512, {"feedback_cost": 1}),
        (512, {"capacity": 1, "feedback_cost": 1}),
        (512, {"capacity": 512}),
    ],
)
def test_the_edges_of_the_settings(arms, settings):
    means = np.where(np.arange(arms) == arms // 2, 0.1, 0.6)
    replay = Replay(draw_bernoulli_losses(means, 10_000), "auto", **settings)
    assert get_served_share(replay, arms // 2, last=2000) > 0.9
    assert len(replay.decisions) < 500


@pytest.mark.parametrize("settings", SETTINGS)
def test_leases_stay_short_enough_to_buffer_and_long_enough_to_be_few(settings):
    steps = [d.steps for d in Replay(generate_trace("gap", 10**6), "auto", **settings).decisions]
    assert max(steps) <= 1000
    assert len(steps) < 3000


def test_the_state_is_a_few_kilobytes_and_explains_itself():
    device = Device("auto", 16, feedback_cost=1.0)
    device.run(np.linspace(0.1, 0.9, 16), 5000)
    device.reload()
    assert len(device.learner.save()) < 8000
    assert "arm0" in device.policy.explain()
