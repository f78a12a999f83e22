"""Known failure modes of bandit systems, tested on every built-in hosting policy."""

import json
import os
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from armful.adapters.policies.lookup import find_policy
from armful.adapters.traces.read import read_trace
from armful.adapters.traces.synthetic import generate_trace
from armful.engine.hosting.decision import Decision, Observation
from armful.engine.protocol.errors import ArmfulError
from armful.plugins import armful_policies
from armful.plugins.baselines.tsallis_switch import TsallisSwitch, compute_tsallis_probabilities
from armful.plugins.episodic.base import EpisodicPolicy
from tests.harness.policies import (
    Device,
    Replay,
    build_arm_names,
    compute_probabilities,
    find_most_served_arm,
)

POLICIES = {name: policy for name, policy in armful_policies().items() if policy.kind == "hosting"}
LEARNERS = [name for name, policy in POLICIES.items() if policy.learns]


def parametrize_capacities(policies):
    cases = [(name, m) for name in policies for m in (1, 2) if m >= POLICIES[name].needs.capacity]
    return pytest.mark.parametrize(("policy", "capacity"), cases)


def make_random_losses(steps=3000, arms=5, seed=0):
    return np.random.default_rng(seed).random((steps, arms))


def replay_actions(losses, policy, capacity=2, **settings):
    return Replay(losses, policy, capacity=capacity, feedback_cost=1, **settings).actions


@parametrize_capacities(POLICIES)
@pytest.mark.parametrize("delay", [0, 24])
def test_a_loss_that_the_device_could_not_see_changes_nothing(policy, capacity, delay):
    losses = make_random_losses()
    run = Replay(losses, policy, capacity=capacity, feedback_cost=1, label_delay=delay)
    is_visible = run.hosted | run.has_feedback[:, None]
    assert not is_visible.all()
    altered = np.where(is_visible, losses, make_random_losses(seed=1))
    assert np.array_equal(replay_actions(altered, policy, capacity, label_delay=delay), run.actions)


@parametrize_capacities(POLICIES)
@pytest.mark.parametrize("delay", [0, 24])
def test_a_future_loss_changes_nothing(policy, capacity, delay):
    losses = make_random_losses(1500)
    original = replay_actions(losses, policy, capacity, label_delay=delay)
    for step in (0, 1, 149, 700):
        altered = np.vstack([losses[:step], 1 - losses[step:].round()])
        revealed = step + delay + 1
        changed = replay_actions(altered, policy, capacity, label_delay=delay)
        assert np.array_equal(changed[:revealed], original[:revealed])


@pytest.mark.parametrize("policy", LEARNERS)
def test_ten_million_one_sided_steps_overflow_nothing(policy):
    # A high switch cost makes leases long, so this takes little time. The totals are as large.
    device = Device(policy, 3, switch_cost=100, feedback_cost=100, horizon=10**7)
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        decisions = device.run([1, 0, 1], 10**7)
    assert find_most_served_arm(decisions[-100:]) == 1
    if isinstance(device.policy, EpisodicPolicy):
        assert_distribution(compute_probabilities(device.policy))
    if isinstance(device.policy, TsallisSwitch):
        assert_distribution(compute_tsallis_probabilities(device.policy.losses, 1.0))


@pytest.mark.parametrize(
    ("policy", "params"), [("exp3", {"eta": 1e6}), ("rocf", {"eta": 1e6}), ("row", {"eta1": 1e6})]
)
def test_weights_far_beyond_a_floats_range_still_give_probabilities(policy, params):
    device = Device(policy, 3, feedback_cost=1, horizon=5000, params=params)
    device.run([1, 0.5, 1], 5000)
    assert np.abs(device.policy.log_weights).max() > 1e6
    assert_distribution(compute_probabilities(device.policy))


def assert_distribution(probabilities):
    assert probabilities.min() >= 0
    assert probabilities.sum() == pytest.approx(1)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300, -0.1])
def test_a_nan_or_huge_loss_is_rejected_before_any_policy_sees_it(bad):
    losses = make_random_losses(20)
    losses[7, 2] = bad
    with pytest.raises(ArmfulError, match="row"):
        Replay(read_trace(losses), "exp3")


@parametrize_capacities(LEARNERS)
@pytest.mark.parametrize("losses", [(0.45, 0.45, 0.01), (0.55, 0.99, 0.99), (0.9, 0.1, 0.9)])
def test_the_best_arm_wins_at_any_index_and_without_rounding(policy, capacity, losses):
    device = Device(policy, 3, capacity=capacity, feedback_cost=1, horizon=20_000)
    decisions = device.run(losses, 20_000)
    assert find_most_served_arm(decisions[len(decisions) // 2 :]) == np.argmin(losses)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_rescaled_trace_with_its_range_declared_gives_the_same_decisions(policy):
    losses = (make_random_losses() * 64).round() / 64
    rescaled = read_trace(losses * 200 - 50, loss_range=(-50, 150))
    assert np.array_equal(replay_actions(rescaled, policy), replay_actions(losses, policy))


@parametrize_capacities(LEARNERS)
def test_late_labels_still_find_the_best_arm(policy, capacity):
    # Each label comes several decisions late, when another arm is being served.
    losses = np.tile([0.9, 0.9, 0.1, 0.9], (30_000, 1))
    run = Replay(losses, policy, capacity=capacity, feedback_cost=1, label_delay=500)
    assert np.mean(run.served[-5000:] == 2) > 0.7


@parametrize_capacities(LEARNERS)
def test_a_new_arm_is_explored_and_wins_if_it_is_best(policy, capacity):
    device = Device(policy, 3, capacity=capacity, feedback_cost=1, horizon=40_000)
    device.run([0.9, 0.5, 0.9], 10_000)
    device.reconfigure(replace(device.app, arms=build_arm_names(4)))
    decisions = device.run([0.9, 0.5, 0.9, 0.0], 30_000)
    assert find_most_served_arm(decisions[len(decisions) // 2 :]) == 3


@parametrize_capacities(LEARNERS)
def test_removing_an_arm_and_changing_costs_retains_the_other_statistics(policy, capacity):
    device = Device(policy, 4, capacity=capacity, feedback_cost=1, horizon=20_000)
    device.run([1, 1, 1, 0], 20_000)
    device.reconfigure(replace(device.app, arms=("arm1", "arm3", "arm2"), switch_cost=2))
    assert not getattr(device.policy, "pending_estimates", None)
    # No more losses arrive, so these decisions depend only on the retained state.
    assert find_most_served_arm([device.decide() for _ in range(10)]) == 1


@pytest.mark.parametrize("policy", POLICIES)
def test_a_device_with_one_remaining_arm_continues(policy):
    device = Device(policy, feedback_cost=1)
    device.run([0, 1, 1, 1], 500)
    if device.policy.needs.capacity > 1:  # the engine holds such a device without its policy
        with pytest.raises(ArmfulError, match="needs a capacity"):
            device.reconfigure(replace(device.app, arms=("arm2",)))
        return
    device.reconfigure(replace(device.app, arms=("arm2",)))
    assert isinstance(device.policy.explain() + device.policy.caveat(), str)
    assert {decision.arms for decision in device.run([1], 500)} == {(0,)}


@parametrize_capacities(LEARNERS)
def test_accepted_losses_change_the_get_state(policy, capacity):
    def get_state(losses):
        device = Device(policy, 3, capacity=capacity, feedback_cost=1)
        device.run(losses, 200)
        return device.learner.save()

    assert get_state([0.2, 0.5, 0.7]) == get_state([0.2, 0.5, 0.7]) != get_state([0.21, 0.52, 0.73])


@parametrize_capacities(POLICIES)
def test_a_learner_restored_at_any_point_makes_the_same_decisions(policy, capacity):
    def list_decisions(reload):
        device = Device(policy, 5, capacity=capacity, feedback_cost=1)
        return list(run_with_irregular_labels(device, reload, leases=150))

    assert list_decisions(reload=True) == list_decisions(reload=False)


def run_with_irregular_labels(device, reload, leases):
    """Yield decisions while labels are late, split or missing, and some leases are pinned."""
    rng, arms, pending = np.random.default_rng(0), len(device.app.arms), []
    for _ in range(leases):
        start, decision = device.step, device.decide()
        yield decision
        if rng.random() < 0.1:
            pinned = Decision(tuple(rng.permutation(arms)[: device.app.capacity].tolist()), 20)
            decision = device.learner.problem.validate_decision(pinned)
            device.hosted = decision.arms
        offsets = np.flatnonzero(rng.random(decision.steps + rng.integers(3)) < rng.random())
        losses = rng.random((len(offsets), len(decision.arms)))
        losses[:, 1:][losses[:, 1:] < 0.2] = np.nan
        split, has_feedback = (
            rng.integers(len(offsets) + 1),
            np.array(decision.full_feedback_at, np.int64),
        )
        feedback = rng.random((len(has_feedback), arms))
        pending += [
            Observation(
                decision, start, offsets[split:], losses[split:], has_feedback, feedback, False
            ),
            Observation(
                decision,
                start,
                offsets[:split],
                losses[:split],
                has_feedback[:0],
                feedback[:0],
                True,
            ),
        ]
        for _ in range(rng.integers(len(pending) + 1)):
            device.learner.observe(pending.pop(0))
            if reload:
                device.reload()


@parametrize_capacities(POLICIES)
def test_irregular_labels_leave_no_nan_and_bounded_state(policy, capacity):
    device = Device(policy, 5, capacity=capacity, feedback_cost=1, horizon=10**5)
    decisions = run_with_irregular_labels(device, reload=False, leases=1000)
    sizes = [len(device.learner.save()) for index, _ in enumerate(decisions) if index % 20 == 0]
    assert min(sizes[-10:]) < 1.1 * max(sizes[5:15])
    arrays = [value for value in vars(device.policy).values() if isinstance(value, np.ndarray)]
    assert not any(np.isnan(array).any() for array in arrays if array.dtype.kind == "f")
    assert device.policy.explain()


@pytest.mark.parametrize("policy", POLICIES)
def test_memory_stays_flat(policy):
    device = Device(policy, feedback_cost=1)
    device.run([0.5, 0.4, 0.5, 0.6], 10_000)
    early = len(device.learner.save())
    device.run([0.5, 0.4, 0.5, 0.6], 100_000)
    assert len(device.learner.save()) < 1.1 * early + 100


def compute_digests():
    losses = make_random_losses()
    return {name: sha256(replay_actions(losses, name).tobytes()).hexdigest() for name in POLICIES}


def test_the_same_seed_repeats_in_another_process():
    module = f"tests.plugins.{Path(__file__).stem}"
    code = f"import json, {module} as module; print(json.dumps(module.compute_digests()))"
    output = subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "12345"},
    )
    assert json.loads(output) == compute_digests()


@pytest.mark.parametrize("policy", LEARNERS)
def test_other_seeds_and_other_devices_differ(policy):
    cases = [{"seed": 0}, {"seed": 1}, {"seed": 2}, {"seed": 0, "device": "other"}]
    runs = {replay_actions(make_random_losses(arms=12), policy, **case).tobytes() for case in cases}
    assert len(runs) == len(cases)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("steps", "arms", "settings"),
    [
        (1, 4, {}),
        (300, 1, {}),
        (300, 2, {"horizon": "doubling"}),
        (300, 4, {"capacity": 4}),
        (300, 4, {"capacity": 3, "horizon": 10}),
        (300, 4, {"switch_cost": 0, "feedback_cost": 0}),
        (300, 4, {"switch_cost": 0}),
        (300, 4, {"feedback_cost": 0}),
        (300, 4, {"switch_cost": 1e12, "feedback_cost": 1e11, "horizon": 2**62}),
        (300, 512, {"feedback_cost": 1}),
    ],
)
def test_boundary_problems(policy, steps, arms, settings):
    trace = generate_trace("stochastic", steps, arms)
    if arms < find_policy(policy).needs.capacity:
        with pytest.raises(ArmfulError, match="needs a capacity"):
            Replay(trace, policy, **settings)
        return
    run = Replay(trace, policy, **settings)
    assert run.ledger.steps == steps
    assert run.ledger.loss == trace.losses[:][np.arange(steps), run.served].sum()
