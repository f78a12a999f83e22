"""ROW, ROCF and Exp3: the paper's equations, its parameters and its two theorems."""

from collections import Counter
from math import exp, log, nan, sqrt

import numpy as np
import pytest
from msgspec.structs import replace
from pytest import approx

from armful.adapters.traces.synthetic import generate_trace
from armful.engine.core.policy import MAX_LEASE
from armful.engine.protocol.errors import ArmfulError
from tests.harness.policies import Device, Replay, build_observation, compute_probabilities

MILLION = 10**6


def test_exp3_matches_the_equations():
    device = Device("exp3", 2, horizon=100, params={"eta": 0.5, "tau": 2})
    first = device.decide()
    (arm,) = first.arms
    assert (first.steps, first.full_feedback_at) == (2, [])

    # (18): (0.2 + 0.6) / 0.5 = 1.6. (19): the weight becomes e^-0.8. (20): 0.449 / 1.449.
    device.learner.observe(build_observation(first, [0.2, 0.6]))
    assert compute_probabilities(device.policy)[[arm, 1 - arm]] == approx(
        [0.310026, 0.689974], abs=1e-6
    )

    second = device.decide()
    device.learner.observe(build_observation(second, [0.31, 0.0]))
    weights = [-0.8 - 0.5 * 0.31 / 0.310026, 0] if second.arms == first.arms else [-0.8, -0.224646]
    assert device.policy.log_weights[[arm, 1 - arm]] == approx(weights, abs=1e-5)


def test_a_late_loss_is_divided_by_its_own_decisions_probability():
    device = Device("exp3", 2, horizon=100, params={"eta": 1, "tau": 1})
    late = device.decide()
    device.learner.observe(build_observation(device.decide(), [1.0]))
    assert device.decide().note.probability != 0.5
    before = device.policy.log_weights.copy()
    device.learner.observe(build_observation(late, [0.25]))
    assert (before - device.policy.log_weights)[late.arms[0]] == approx(0.25 / 0.5)


def make_rocf_device(seed=0, **params):
    return Device("rocf", 3, feedback_cost=1, horizon=100, seed=seed, params=params)


def test_rocf_matches_the_equations():
    device = make_rocf_device(eta=0.1, tau=5)
    decision = device.decide()
    assert (len(decision.arms), decision.steps, len(decision.full_feedback_at)) == (1, 5, 1)
    # (21), times τ: 0, 2.5 and 5. The served arm's own losses play no part.
    device.learner.observe(build_observation(decision, [0.9] * 5, feedback=[[0, 0.5, 1]]))
    assert device.policy.log_weights == approx([0, -0.25, -0.5])
    assert compute_probabilities(device.policy) == approx([0.419229, 0.326496, 0.254275], abs=1e-6)


def test_rocf_keeps_its_arm_with_the_probability_of_its_weight_ratio():
    unchanged_count, offsets = 0, Counter()
    for seed in range(1000):
        device = make_rocf_device(seed, eta=0.1, tau=5)
        first = device.decide()
        device.learner.observe(build_observation(first, [1] * 5, feedback=[[1, 1, 1]]))
        unchanged_count += device.decide().arms == first.arms
        offsets.update(first.full_feedback_at)
    weight_ratio = exp(-0.5)
    assert unchanged_count / 1000 == approx(weight_ratio + (1 - weight_ratio) / 3, abs=0.04)
    assert [offsets[offset] for offset in range(5)] == approx([200] * 5, abs=45)


def test_rocf_learns_from_feedback_bought_under_a_cap():
    device = make_rocf_device(eta=0.1, tau=5)
    capped = replace(device.decide(), note=None)
    device.learner.observe(build_observation(capped, [0.9] * 5, feedback=[[0, 0.5, 1]]))
    assert device.policy.log_weights == approx([0, -0.25, -0.5])


@pytest.mark.parametrize(("feedback_cost", "buys"), [(2.99, True), (3, False), (None, False)])
def test_rocf_buys_feedback_only_below_three_quarters_of_k_switches(feedback_cost, buys):
    losses = generate_trace("gap", 3000)
    rocf, exp3 = (Replay(losses, name, feedback_cost=feedback_cost) for name in ("rocf", "exp3"))
    assert rocf.has_feedback.any() == buys
    assert not exp3.has_feedback.any()
    assert np.array_equal(rocf.actions, exp3.actions) != buys


def make_row_device(arms=3, **settings):
    return Device("row", arms, horizon=100, params={"eta1": 0.1, "eta2": 0.2}, **settings)


def test_row_matches_the_equations():
    device = make_row_device()
    first, second = device.decide(), device.decide()
    (primary, worse), (same_primary, better) = first.arms, second.arms
    assert primary == same_primary
    assert {primary, worse, better} == {0, 1, 2}
    assert first.steps == 3  # floor(ln 2 / 0.2)
    assert (first.serve.rate, first.serve.decay, first.serve.scores) == (0.2, 1, (0, 0))

    # (28) leaves out each sub-episode's last step, and divides by (M - 1) / (K - 1) = 1/2:
    # (0.4 + 0.6) × 2 = 2, and (-0.5 + 0) × 2 = -1. Nothing changes until the episode is complete.
    device.learner.observe(build_observation(first, [[0.1, 0.5], [0.2, 0.8], [1, 0]]))
    assert not device.policy.log_weights.any()
    device.learner.observe(build_observation(second, [[0.5, 0], [0.3, 0.3], [0, 1]]))
    assert device.policy.log_weights[[primary, worse, better]] == approx([0, -0.2, 0.1])

    # (25) and (26): the device starts the next sub-episode from these weights.
    third = device.decide()
    weights = np.exp([{primary: 0, worse: -0.2, better: 0.1}[arm] for arm in third.arms])
    on_device = np.exp(-third.serve.rate * np.array(third.serve.scores))
    assert on_device / on_device.sum() == approx(weights / weights.sum())


def test_row_accepts_split_reordered_missing_and_overrun_labels():
    device = make_row_device()
    first, second = device.decide(), device.decide()
    device.decide()
    for partial in [
        build_observation(second, [[0.5, 0], [0.3, nan], [0, 1], [0, 1]]),
        build_observation(first, [[0.2, 0.8]], offsets=[1], final=False),
        build_observation(first, [[0.1, 0.5]], offsets=[0], final=False),
        build_observation(first),
    ]:
        assert not device.policy.log_weights.any()
        device.learner.observe(partial)
    assert device.policy.log_weights[[*first.arms, second.arms[1]]] == approx([0, -0.2, 0.1])
    assert not device.policy.pending_estimates


def test_an_episode_interrupted_by_a_daily_limit_updates_the_weights_and_leaves_nothing_pending():
    device = make_row_device(4)
    first, capped, last = device.decide(), replace(device.decide(), note=None), device.decide()
    for decision in (first, capped, last):
        device.learner.observe(build_observation(decision, [[0, 1]] * 3))
    secondaries = [decision.arms[1] for decision in (first, capped, last)]
    assert device.policy.log_weights[secondaries] == approx([-0.6, 0, -0.6])
    assert not device.policy.pending_estimates


def test_row_pads_the_last_group_from_the_arms_already_seen():
    device = make_row_device(6, capacity=3)
    for _ in range(30):
        groups = [device.decide().arms for _ in range(3)]
        assert len({group[0] for group in groups}) == 1
        secondaries = Counter(arm for group in groups for arm in group[1:])
        assert sorted(secondaries.values()) == [1, 1, 1, 1, 2]


def test_the_default_parameters_are_the_papers():
    def start_policy(policy, **settings):
        return Device(policy, horizon=MILLION, feedback_cost=1, **settings).policy

    two, three = start_policy("row"), start_policy("row", capacity=3)
    assert (two.schedule.rate, two.inner_rate) == approx((3.848e-5, 5.542e-3), rel=1e-3)
    assert (two.schedule.part_steps, two.schedule.parts) == (125, 3)
    assert (three.schedule.part_steps, three.schedule.parts) == (147, 2)
    # η = (ln 4)^(2/3) / 10⁴, over the cube root of 3 for Exp3.
    # τ = 100 / (ln 4)^(1/3) = 89.7, times the cube root of 9/64 for Exp3.
    rocf, exp3 = start_policy("rocf").schedule, start_policy("exp3").schedule
    assert (rocf.rate, exp3.rate) == approx((1.2433e-4, 8.6204e-5), rel=1e-4)
    assert (rocf.step_count, exp3.step_count) == (89, 46)


@pytest.mark.parametrize("params", [{"tau2": 1}, {"eta1": 0}, {"eta2": nan}, {"tau": 5}])
def test_a_bad_parameter_is_rejected_by_name(params):
    with pytest.raises(ArmfulError, match=next(iter(params))):
        Device("row", params=params)


def test_row_needs_two_slots():
    with pytest.raises(ArmfulError, match="capacity of 2"):
        Device("row", capacity=1)


@pytest.mark.parametrize(("horizon", "word"), [(18_000, "below"), (20_000, "near")])
def test_row_warns_when_the_horizon_is_too_short_for_its_theorem(horizon, word):
    caveat = Device("row", 10, horizon=horizon).policy.caveat()
    assert "18,569 steps" in caveat  # 448 × 81 × ln 10 / 4.5
    assert f"{horizon:,} is {word}" in caveat
    assert not Device("row", 10, horizon=MILLION).policy.caveat()


def test_a_sub_episode_longer_than_a_lease_is_one_sub_episode():
    params = {"eta1": 1e-6, "tau2": MAX_LEASE + 10}
    device = Device("row", 2, horizon=MILLION, params=params)
    head, tail = device.run([0, 1], MAX_LEASE + 10)
    assert (head.arms, head.steps, head.serve.carry) == (tail.arms, MAX_LEASE, False)
    assert (tail.steps, tail.serve.carry) == (10, True)
    assert np.ptp(device.policy.log_weights) == approx(1e-6 * (MAX_LEASE + 9))


def test_an_episode_longer_than_a_lease_buys_feedback_once():
    device = make_rocf_device(eta=1e-6, tau=3 * MAX_LEASE)
    leases = device.run([0, 0, 1], 3 * MAX_LEASE)
    assert len({lease.arms for lease in leases}) == 1
    assert sum(len(lease.full_feedback_at) for lease in leases) == 1
    assert device.policy.log_weights == approx([0, 0, -0.3])


def test_without_a_horizon_it_restarts_for_twice_as_long():
    device = Device("exp3", 2, params={"first_horizon": 8, "tau": 4})
    horizons = []
    for _ in range(14):
        decision = device.decide()
        horizons.append((device.policy.horizon, not device.policy.log_weights.any()))
        device.learner.observe(build_observation(decision, [1] * 4))
    assert [horizon for horizon, _ in horizons] == [8] * 2 + [16] * 4 + [32] * 8
    assert [index for index, (_, is_reset) in enumerate(horizons) if is_reset] == [0, 2, 6]


def test_a_label_from_before_a_restart_is_dropped():
    device = Device("exp3", 2, params={"first_horizon": 4, "tau": 4})
    before = device.decide()
    device.decide()
    device.learner.observe(build_observation(before, [1] * 4))
    assert not device.policy.log_weights.any()
    assert not device.policy.pending_estimates


def test_replay_gives_the_expected_ledger():
    # Each arm's loss is the same, so only the switches depend on the draws: ROW at capacity 2 of
    # 3 loads two arms, then one for the second sub-episode.
    losses = np.repeat([[0.5], [0.25], [0], [1]], 3, axis=1)
    replay = Replay(losses, "row", switch_cost=2, feedback_cost=7, params={"tau2": 2})
    ledger = replay.ledger
    assert (ledger.steps, ledger.loss, ledger.switches, ledger.feedback_requests) == (4, 1.75, 3, 0)
    assert (ledger.cost, replay.regret) == (1.75 + 3 * 2, 4)

    # With no losses ROCF never leaves its arm: one switch, and one request in each of 3 episodes.
    replay = Replay(np.zeros((6, 3)), "rocf", switch_cost=2, feedback_cost=0.5, params={"tau": 2})
    assert (replay.ledger.switches, replay.ledger.feedback_requests) == (1, 3)
    assert (replay.ledger.cost, replay.regret) == (2 + 3 * 0.5, 1.5)


def compute_regret_bound(policy, steps, arms, capacity):
    """Theorems 3.4 and 4.1, with both costs 1."""
    if policy == "row":
        b3 = min(capacity, arms - capacity)
        return 8 * sqrt((5 / 2 + 2 * b3) * log(arms) * steps) * (arms - 1) / (capacity - 1) + b3 + 1
    if policy == "rocf":
        return 7 / 2 * log(arms) ** (1 / 3) * steps ** (2 / 3) + 3 * log(arms)
    b1 = 3 / 2 * (3 / 4) ** (1 / 3) + 2 * (16 / 9) ** (1 / 3)
    return b1 * (arms * log(arms)) ** (1 / 3) * steps ** (2 / 3)


@pytest.mark.parametrize("kind", ["ds", "counter-1", "counter-2", "counter-3", "one-sided"])
@pytest.mark.parametrize(("policy", "capacity"), [("exp3", 1), ("rocf", 1), ("row", 2), ("row", 3)])
def test_regret_is_within_the_theorems(kind, policy, capacity):
    steps = 50_000
    # On the one-sided trace, a policy that learned nothing would be over each bound.
    trace = (
        np.tile([1, 0, 1, 1], (steps, 1)) if kind == "one-sided" else generate_trace(kind, steps)
    )
    runs = [Replay(trace, policy, capacity=capacity, feedback_cost=1, seed=s) for s in range(3)]
    assert (
        np.mean([run.regret for run in runs])
        < compute_regret_bound(policy, steps, 4, capacity)
        < 0.75 * steps
    )


@pytest.mark.parametrize("policy", ["exp3", "rocf", "row"])
def test_the_doubling_trick_costs_only_its_constant_factor(policy):
    steps, power = 200_000, 1 / 2 if policy == "row" else 2 / 3
    losses = np.tile([1, 0, 1, 1], (steps, 1))
    regret = Replay(losses, policy, feedback_cost=1, horizon="doubling").regret
    assert (
        regret
        < compute_regret_bound(policy, steps, 4, 2) * 2**power / (2**power - 1)
        < 0.75 * steps
    )
