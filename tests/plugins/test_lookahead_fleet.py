"""Fleet learning in `lookahead`."""

import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

from armful import FleetStatistics, Now, Plan, Rule, StagedApp
from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.staged import replay_rounds
from armful.adapters.simulation.staged_hindsight import compute_hindsight_costs
from armful.adapters.simulation.staged_kernel import StagedKernel
from armful.adapters.traces.staged import StagedTrace
from armful.adapters.traces.synthetic_staged import generate_staged_source
from armful.engine.core.ledger import Ledger
from armful.engine.sessions.learner import Learner
from armful.plugins.lookahead.policy import Lookahead

SOURCE = generate_staged_source(1)


def draw_traces(sources, round_count):
    return {f"d{index}": source.draw(round_count, index) for index, source in enumerate(sources)}


def compute_regret(traces, devices, app=SOURCE.app):
    ledgers, problem = replay_fleet(traces, app, Lookahead).ledgers, app.build_problem()
    best_costs = (compute_hindsight_costs(traces[each], problem).best_plan_cost for each in devices)
    return sum(ledgers[each].cost for each in devices) - sum(best_costs)


def make_trained_learner(trace, app):
    learner = Learner(Lookahead, app, app.build_problem(), "peer")
    replay_rounds(trace, app, Lookahead, on_lease=learner.observe)
    return learner


def decide_with_peer(peer, app):
    arrays = peer.get_contribution().arrays
    fleet = FleetStatistics(arrays, {key: values != 0 for key, values in arrays.items()}, 1)
    learner = Learner(Lookahead, app, app.build_problem(), "new")
    return learner.decide(Now(0, fleet=fleet)), learner


def test_similar_devices_share_the_cost_of_exploration():
    traces = draw_traces([SOURCE] * 10, 3000)
    alone = compute_regret(traces, traces, replace(SOURCE.app, fleet_learning=False))
    assert compute_regret(traces, traces) < alone / 2


def test_unrelated_devices_cost_little():
    traces = draw_traces(map(generate_staged_source, range(6)), 5000)
    alone = compute_regret(traces, traces, replace(SOURCE.app, fleet_learning=False))
    assert compute_regret(traces, traces) < 1.25 * alone


def test_a_busy_device_with_inverted_losses_costs_the_others_little_more_than_learning_alone():
    traces = draw_traces([SOURCE] * 10, 3000)
    honest_devices = list(traces)
    alone = compute_regret(traces, honest_devices, replace(SOURCE.app, fleet_learning=False))
    # Its rounds all precede the others', which is the worst case of a high request rate.
    inverted = SOURCE.draw(100_000, 99)
    traces["inverted"] = dataclasses.replace(
        inverted, losses=1 - inverted.losses, fleet_steps=np.arange(-100_000, 0)
    )
    assert compute_regret(traces, honest_devices) < 1.5 * alone


def test_a_new_device_starts_with_the_fleets_plan_and_shares_nothing_of_it():
    losses = np.tile([0.9, 0.1], (2000, 1))
    app = StagedApp(actions={"a": 1, "b": 2}, stages=1)
    peer = make_trained_learner(StagedTrace(np.zeros((2000, 3), np.uint8), [[""]] * 3, losses), app)
    plan, learner = decide_with_peer(peer, app)
    assert plan.rules[0].next == "b"
    assert "from the fleet" in learner.policy.explain()
    assert learner.get_contribution() is None


@pytest.mark.parametrize("change", [{"stages": 2}, {"bins": 4}, {"actions": {"x": 1, "tiny": 2}}])
def test_counts_from_a_different_problem_are_ignored(change):
    peer = make_trained_learner(SOURCE.draw(500, 0), SOURCE.app)
    _, learner = decide_with_peer(peer, replace(SOURCE.app, **change))
    assert "no labelled rounds yet" in learner.policy.explain()


def test_many_distinct_feedbacks_stay_within_the_contribution_limits():
    rng, app = np.random.default_rng(0), StagedApp(actions=dict.fromkeys("abcdef", 1), stages=3)
    names = [[str(code) for code in range(200)]] * 7
    trace = StagedTrace(
        rng.integers(200, size=(3000, 7), dtype=np.uint8), names, rng.random((3000, 6))
    )
    peer = make_trained_learner(trace, app)
    assert len(peer.policy.graph.outcomes) > 2000
    assert sum(array.size for array in peer.get_contribution().arrays.values()) > 60_000
    assert "from the fleet" in decide_with_peer(peer, app)[1].policy.explain()


def test_follow_ups_separate_a_states_losses_by_the_earlier_feedback():
    """After `a` and `b`, `c` helps only if `a` gave "hard". `b` gives no feedback to show that."""
    rng, app = np.random.default_rng(0), StagedApp(actions=dict.fromkeys("abc", 1), cost_weight=0.1)
    is_hard = rng.integers(2, size=4000, dtype=np.uint8)
    feedbacks = np.zeros((4000, 4), np.uint8)
    feedbacks[:, 1] = is_hard
    losses = np.array([[0.6, 0.0, 0.6], [0.9, 0.8, 0.1]])[is_hard]
    trace = StagedTrace(feedbacks, [[""], ["easy", "hard"], [""], [""]], losses)
    plan = Plan([Rule((), None, "a"), Rule(("a",), None, "b"), Rule(("a", "b"), None, "c")], 4000)
    problem = app.build_problem()
    peer = Learner(Lookahead, app, problem, "peer")
    peer.observe(StagedKernel(trace, problem).run_lease(plan, 0, 4000, 0, Ledger()).observation)
    graph, follow_ups = peer.policy.graph, peer.policy.follow_ups.expand(peer.policy.graph)
    count, total = follow_ups[graph.outcomes[("a",), "hard", "b", ""], 2]
    assert (count, total) == pytest.approx((is_hard.sum(), 0.1 * is_hard.sum()))


def test_a_fleet_plan_is_near_optimal_where_the_last_feedback_alone_misleads():
    source = generate_staged_source(2, actions=6, feedbacks=5, starts=3)
    app, problem = source.app, source.app.build_problem()
    rules = [Rule(ran, None, a[0], dict.fromkeys(a, 10**6)) for ran, a in problem.paths.items()]
    peer, trace = Learner(Lookahead, app, problem, "peer"), source.draw(100_000, 0)
    kernel = StagedKernel(trace, problem)
    peer.observe(kernel.run_lease(Plan(rules, 100_000), 0, 100_000, 0, Ledger()).observation)
    best_cost = compute_hindsight_costs(trace, problem).best_plan_cost

    def compute_plan_regret(plan):
        greedy_plan = Plan([replace(rule, explore={}) for rule in plan.rules], 100_000)
        kernel.run_lease(greedy_plan, 0, 100_000, 0, ledger := Ledger())
        return ledger.cost - best_cost

    # Both plans come from the same uniformly explored rounds.
    fleet_plan, lone_plan = decide_with_peer(peer, app)[0], peer.decide(Now(0))
    assert compute_plan_regret(fleet_plan) < compute_plan_regret(lone_plan) / 3
