"""The baseline policies, against values derived from their formulas."""

from math import nan

import numpy as np
import pytest
from pytest import approx

import armful
from armful.adapters.cli.trace_options import parse_pairs
from armful.engine.core.policy import MAX_LEASE, Now
from armful.engine.hosting.app import Arm, HostingApp
from armful.engine.hosting.decision import Decision
from armful.engine.protocol.errors import ArmfulError
from armful.engine.sessions.learner import Learner
from armful.plugins.baselines.fixed import Fixed
from armful.plugins.baselines.tsallis_switch import compute_tsallis_probabilities
from tests.harness.policies import Device, Replay, build_observation, build_trace

BATCHED = ["thompson", "ucb", "epsilon-greedy"]


def observe_losses(device, arm, losses):
    """Deliver losses for an arm that the policy did not request, as under a pin."""
    device.learner.observe(build_observation(Decision((arm,), len(losses)), losses))


@pytest.mark.parametrize("policy", BATCHED)
def test_every_hosted_arms_losses_are_counted_without_rounding(policy):
    device = Device(policy, capacity=3, params={"batch": 2})
    decision = device.decide()
    assert (len(decision.arms), decision.steps) == (3, 2)
    device.learner.observe(
        build_observation(decision, [[0.9, 0.01, nan], [0.5, 0, nan], [0.1, nan, 1]])
    )
    assert device.policy.counts[list(decision.arms)].tolist() == [3, 2, 1]
    assert device.policy.totals[list(decision.arms)] == approx([1.5, 0.01, 1])
    assert f"arm{decision.arms[1]}: lowest mean loss (0.005" in device.policy.explain()


@pytest.mark.parametrize(("cost", "steps"), [(0, 1), (1, 150), (4, 300), (1e12, MAX_LEASE)])
def test_the_batch_grows_with_the_switch_cost(cost, steps):
    assert Device("thompson", switch_cost=cost).decide().steps == steps


def test_thompson_matches_the_formula():
    device = Device("thompson", 2, capacity=1)
    observe_losses(device, 0, [0.5, 0.5])
    observe_losses(device, 1, [1.0])
    # Beta(2, 2) is below Beta(2, 1) with probability ∫ 6x(1 - x)(1 - x²) dx = 0.7.
    fraction = np.mean([device.decide().arms == (0,) for _ in range(2000)])
    assert fraction == approx(0.7, abs=0.03)


@pytest.mark.parametrize(("exploration", "hosted"), [(0.18, 0), (0.19, 1)])
def test_ucb_matches_the_formula(exploration, hosted):
    device = Device("ucb", 2, capacity=1, params={"exploration": exploration})
    observe_losses(device, 0, [0.25] * 8)
    assert device.decide().arms == (1,)
    observe_losses(device, 1, [0.3, 0.3])
    # The means are 3/10 and 1.6/4, and the widths √(ln 10 / 8) = 0.5365 and √(ln 10 / 2) = 1.073.
    # So the bounds are equal at an exploration of 0.1 / 0.5365 = 0.186.
    assert device.decide().arms == (hosted,)


def test_epsilon_greedy_matches_the_formula():
    device = Device("epsilon-greedy", capacity=1, params={"epsilon": 0.4})
    for arm, loss in enumerate([0.5, 0.2, 0.3, 0.9]):
        observe_losses(device, arm, [loss] * 10)
    fractions = np.bincount([device.decide().arms[0] for _ in range(2000)]) / 2000
    assert fractions == approx([0.1, 0.7, 0.1, 0.1], abs=0.03)


def test_with_two_slots_the_best_arm_is_served_while_the_other_slot_explores():
    device = Device("epsilon-greedy", params={"epsilon": 1})
    for arm, loss in enumerate([0.5, 0.25, 0.75, 1]):
        observe_losses(device, arm, [loss] * 8)
    decisions = [device.decide() for _ in range(50)]
    assert {decision.arms for decision in decisions} == {(1, 0), (1, 2), (1, 3)}
    against_first = next(decision for decision in decisions if decision.arms == (1, 0))
    assert against_first.serve.scores == approx([9 * 3 / 10, 9 * 5 / 10])


def test_tsallis_probabilities_match_the_formula():
    # With η = 2 they are 1 / (Cᵢ - ν)², and 1/1.25² + 1/(5/3)² = 0.64 + 0.36.
    assert compute_tsallis_probabilities(np.array([7, 7 + 5 / 12]), 2) == approx([0.64, 0.36])
    assert compute_tsallis_probabilities(np.zeros(512), 0.1) == approx(np.full(512, 1 / 512))
    assert compute_tsallis_probabilities(np.array([1e30, 0]), 1) == approx([0, 1])


def test_tsallis_switch_matches_the_formula():
    device = Device("tsallis-switch", capacity=1, switch_cost=4)
    first = device.decide()
    assert (first.steps, first.note) == (3, approx(0.25))  # a = 1.5 × 4 × √(1/4)
    device.learner.observe(build_observation(first, [0.5, nan, 0.25, 1]))
    assert device.policy.losses[first.arms[0]] == approx(0.75 / 0.25)

    # In block 2, a = √18 and η = 2 × √(2/2) / (a + 1).
    second = device.decide()
    rate = 2 / (1 + 18**0.5)
    assert second.note == approx(
        compute_tsallis_probabilities(device.policy.losses, rate)[second.arms[0]]
    )
    assert [second.steps, device.decide().steps, device.decide().steps] == [5, 6, 6]


def test_tsallis_switchs_spare_slots_save_switches_and_change_nothing_else():
    losses = np.random.default_rng(0).random((5000, 4))
    one, three = (Replay(losses, "tsallis-switch", capacity=capacity) for capacity in (1, 3))
    assert np.array_equal(one.served, three.served)
    assert three.ledger.switches < one.ledger.switches / 2


def test_fixed_gives_the_expected_ledger():
    trace = build_trace([[0.25, 0, 0.5], [1, 0, 0], [0.5, 0, 0.25]])
    # arm2 is first, so it is served on the tie. Then arm0 leads by 0.25, then arm2 by 0.75.
    replay = Replay(trace, "fixed", switch_cost=3, params={"arms": "arm2, arm0"})
    assert replay.served.tolist() == [2, 0, 2]
    assert (replay.ledger.loss, replay.ledger.switches, replay.ledger.cost) == (1.75, 2, 7.75)
    assert replay.regret == 7.75 - 3


@pytest.mark.parametrize(
    ("arm_names", "hosted"),
    [("", (0,)), ("a,b", (1,)), ("7", (2,)), (["7", "x"], (2, 0)), ("x,x", (0,))],
)
def test_fixed_parses_each_form_of_arm_names(arm_names, hosted):
    assert Device("fixed", ("x", "a,b", "7"), params={"arms": arm_names}).decide().arms == hosted


@pytest.mark.parametrize(
    ("arm_names", "message"),
    [("arm11", "Did you mean 'arm1'"), ("arm0,arm1,arm2", "capacity of 2")],
)
def test_fixed_rejects_arms_that_it_cannot_host(arm_names, message):
    with pytest.raises(ArmfulError, match=message):
        Device("fixed", params={"arms": arm_names})


def test_fixed_follows_its_arm_by_name_and_continues_without_it():
    device = Device("fixed", params={"arms": "arm2"})
    device.reconfigure(HostingApp(arms=("arm2", "arm0")))
    assert (device.decide().arms, device.policy.explain()) == ((0,), "always arm2")
    device.reconfigure(HostingApp(arms=("arm1", "arm0")))
    assert (device.decide().arms, device.policy.explain()) == ((0,), "always arm1")


@pytest.mark.parametrize("name", ["1", "1.0", "1.10"])
def test_an_arm_named_like_a_number_is_taken_as_typed(name):
    params = dict(parse_pairs([f"arms={name}"], "--param"))
    losses = {"1": [0.1], "1.0": [0.2], "1.1": [0.3], "1.10": [0.4]}
    assert armful.replay(losses, "fixed", params=params).loss == losses[name][0]


def test_fixed_hosts_the_default_arm_if_none_is_named():
    assert Device("fixed", default_arm="arm2").decide().arms == (2,)


def test_fixed_hosts_the_named_arms_that_fit_in_memory():
    arms = tuple(Arm(name, size_mb=size) for name, size in {"a": 6, "b": 6, "c": 3}.items())
    app = HostingApp(arms=arms, capacity=3, policy="fixed", params={"arms": "a,b,c"})
    learner = Learner(Fixed, app, app.build_problem(memory_mb=10), "d1")
    assert learner.decide(Now(0)).arms == (0, 2)
