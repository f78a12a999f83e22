"""FAL and `lookahead` on one device."""

from collections import Counter
from math import ceil, log, pi, sqrt

import numpy as np
import pytest
from msgspec.structs import replace

from armful import Now, StagedApp
from armful.adapters.simulation.staged import replay_rounds
from armful.adapters.simulation.staged_hindsight import compute_hindsight_costs
from armful.adapters.traces.staged import StagedTrace
from armful.adapters.traces.synthetic_staged import StagedSource, generate_staged_source
from armful.engine.protocol.plan_executor import PlanExecutor
from armful.engine.sessions.learner import Learner
from armful.plugins.fal.policy import Fal
from armful.plugins.lookahead.policy import Lookahead

for_both_policies = pytest.mark.parametrize("policy", [Fal, Lookahead])
ROUNDS = 100_000


def make_source(spends, emissions, means, **settings):
    """Two equally likely kinds of input and no start. An action's loss depends on the kind."""
    emissions = [np.array(table, float) for table in emissions]
    tables = zip(means, emissions, strict=True)
    means = [np.repeat(np.array(mean)[:, None], table.shape[1], 1) for mean, table in tables]
    app = StagedApp(actions=spends, **settings)
    return StagedSource(app, np.array([0.5, 0.5]), [np.ones((2, 1)), *emissions], means)


UNINFORMATIVE, INFORMATIVE = [[1], [1]], [[1, 0], [0, 1]]
# `tiny` predicts its own errors. Best-first costs 0.02 + (0.05 + 0.1 + 0.3) / 2 = 0.245.
CASCADE = make_source(
    {"tiny": 1, "cloud": 15},
    [INFORMATIVE, UNINFORMATIVE],
    [[0.05, 0.4 + 0.15], [0.1, 0.1]],
    cost_weight=0.02,
)
# `probe` is useless alone, but its feedback selects which specialist to run.
PROBE = make_source(
    {"probe": 1, "day": 2, "night": 3},
    [INFORMATIVE, UNINFORMATIVE, UNINFORMATIVE],
    [[0.9, 0.9], [0.05, 0.75], [0.85, 0.05]],
    stages=2,
    cost_weight=0.01,
)


def replay_leases(trace, app, policy, **options):
    leases = []
    ledger = replay_rounds(trace, app, policy, on_lease=leases.append, **options)
    return ledger, leases


def replay_plans(trace, app, policy, **options):
    return [leases.decision for leases in replay_leases(trace, app, policy, **options)[1]]


def make_trained_learner(observations, app, policy):
    learner = Learner(policy, app, app.build_problem(), "replay")
    for observation in observations:
        learner.observe(observation)
    return learner


def get_choices(plan):
    return {(rule.ran, rule.feedback): rule.next for rule in plan.rules}


def concatenate_traces(*traces):
    feedbacks = np.vstack([trace.feedbacks for trace in traces])
    return StagedTrace(feedbacks, traces[0].names, np.vstack([trace.losses for trace in traces]))


def test_fal_converges_to_best_first():
    ledger, leases = replay_leases(CASCADE.draw(ROUNDS, 0), CASCADE.app, Fal)
    last = get_choices(leases[-1].decision)
    assert (last[(), "f0"], last[("tiny",), "f0"], last[("tiny",), "f1"]) == ("tiny", None, "cloud")
    assert ledger.cost / ROUNDS == pytest.approx(0.245, abs=0.005)


@pytest.mark.parametrize("label_delay", [0, 300])
def test_fal_explores_to_its_threshold_and_no_further(label_delay):
    rounds, d = 30_000, 4 / 0.25**2
    app = replace(PROBE.app, params={"gap": 0.25})
    _, leases = replay_leases(PROBE.draw(rounds, 1), app, Fal, label_delay=label_delay)
    plays = Counter()
    for transition in (transition for lease in leases for transition in lease.tallies()):
        plays[transition.ran, transition.action] += transition.count
    stages, feedbacks, actions, states = 2, 2, 3, 5
    log_term = log(rounds / sqrt(0.05 / (2 * pi**2 / 6 * feedbacks * actions * stages)))
    # Greedy runs `day` and stops, so every other play explored.
    explored = [count for cell, count in plays.items() if cell != ((), "day")]
    assert len(explored) == 4
    assert all(0.9 * d * log_term < count <= ceil(d * log_term) for count in explored)
    assert sum(explored) <= 2 * stages * feedbacks * actions * d * states * log_term


def test_fal_stops_after_exploring_and_draws_at_random():
    _, (first, *_) = replay_leases(PROBE.draw(100, 0), PROBE.app, Fal)
    assert (first.actions[:, 1] == -1).all()
    assert set(first.actions[:, 0]) == {0, 1, 2}


def test_fal_estimates_are_unbiased():
    """Crediting `tiny` only where the round stopped after it would give 0.05, not 0.3."""
    estimates = []
    for seed in range(40):
        _, leases = replay_leases(CASCADE.draw(2000, seed), replace(CASCADE.app, seed=seed), Fal)
        cells = make_trained_learner(leases, CASCADE.app, Fal).policy.cells
        first, unsure = cells[0, "start"]["f0"], cells[1, "tiny"]["f1"]
        played = first["tiny"], first["cloud"], unsure[None], unsure["cloud"]
        estimates.append([loss / count for count, loss in played])
    errors = np.mean(estimates, axis=0) - [0.3, 0.1, 0.55, 0.1]
    assert (abs(errors) < 3 * np.std(estimates, axis=0) / sqrt(len(estimates))).all()


def test_lookahead_runs_a_probe_that_greedy_never_would():
    trace = PROBE.draw(ROUNDS, 0)
    ledger, leases = replay_leases(trace, PROBE.app, Lookahead)
    assert np.mean(leases[-2].actions[:, 0] == 0) > 0.95
    assert ledger.cost / ROUNDS == pytest.approx(0.085, abs=0.005)
    assert replay_rounds(trace, PROBE.app, Fal).cost / ROUNDS > 0.4


def test_both_approach_their_benchmarks_and_lookahead_halves_the_regret():
    regrets, excesses = [], []
    for seed in range(10):
        source = generate_staged_source(seed)
        trace, app = source.draw(ROUNDS, seed), source.app
        best = compute_hindsight_costs(trace, app.build_problem())
        excesses.append(replay_rounds(trace, app, Fal).cost - best.best_first_cost)
        costs = [replay_rounds(trace, app, Lookahead).cost]
        costs += [replay_rounds(trace, replace(app, params={"d": d}), Fal).cost for d in (1, 3, 10)]
        regrets.append(np.array(costs) - best.best_plan_cost)
    # Where two actions nearly tie, FAL may settle on the one that best-first rejects.
    assert sorted(excesses)[-2] < 0.02 * ROUNDS
    assert max(regret[0] for regret in regrets) < 0.01 * ROUNDS
    lookahead_regret, *fal_regrets = np.mean(regrets, axis=0)
    assert lookahead_regret < min(fal_regrets) / 2


def test_lookahead_follows_a_feedback_that_changes_its_meaning():
    before, after = PROBE.draw(20_000, 0), PROBE.draw(5000, 1)
    after.feedbacks[:, 1] ^= 1
    ledger = replay_rounds(concatenate_traces(before, after), PROBE.app, Lookahead)
    # Staying on the first plan would add 0.75 in each of the last 5,000 rounds.
    assert ledger.cost - 0.085 * 25_000 < 1300


def test_lookahead_finds_an_action_that_improved_while_it_was_not_run():
    poor, good = (
        make_source({"a": 1, "b": 2}, [UNINFORMATIVE] * 2, [[0.4, 0.4], [b, b]], stages=1)
        for b in (0.8, 0.05)
    )
    leases = replay_plans(
        concatenate_traces(poor.draw(20_000, 0), good.draw(20_000, 1)), poor.app, Lookahead
    )
    assert get_choices(leases[-1])[(), None] == "b"


def test_lookahead_sees_no_drift_where_there_is_none():
    source = generate_staged_source(0, actions=5, feedbacks=5, stages=2, starts=1)
    steps = [plan.steps for plan in replay_plans(source.draw(30_000, 0), source.app, Lookahead)]
    assert steps == sorted(steps)


def test_lookahead_distinguishes_small_losses_with_low_variance():
    losses = np.random.default_rng(0).uniform([0.012, 0.010], [0.014, 0.012], (20_000, 2))
    trace = StagedTrace(np.zeros((20_000, 3), np.uint8), [[""]] * 3, losses)
    _, leases = replay_leases(trace, StagedApp(actions={"a": 1, "b": 2}, stages=1), Lookahead)
    assert np.mean(leases[-2].actions[:, 0] == 1) > 0.97


def make_random_problem(seed):
    rng = np.random.default_rng(seed)
    actions, feedbacks, starts, stages = rng.integers([1, 1, 1, 1], [6, 5, 4, 5]).tolist()
    source = generate_staged_source(seed, actions=actions, feedbacks=feedbacks, starts=starts)
    spends = np.sort(rng.integers(0, 30, actions) / 10).tolist()
    app = StagedApp(
        actions={f"a{index}": spend for index, spend in enumerate(spends)},
        stages=stages,
        budget=spends[-1] + int(rng.integers(0, 30)) / 10,
        cost_weight=rng.uniform(0, 0.05),
        seed=seed,
    )
    return source.draw(1200, seed), app, int(rng.choice([0, 7, 200]))


@for_both_policies
@pytest.mark.parametrize("seed", range(25))
def test_rounds_respect_the_limits_and_reveal_only_actions_that_ran(policy, seed):
    trace, app, delay = make_random_problem(seed)
    ledger, leases = replay_leases(trace, app, policy, label_delay=delay)
    actions = np.vstack([lease.actions for lease in leases])
    ran = (actions[:, :, None] == np.arange(len(app.actions))).sum(axis=1)
    spent = ran @ list(app.actions.values())
    assert ran.max() == 1
    assert ran.sum(axis=1).min() >= 1
    assert ran.sum(axis=1).max() <= app.stages
    assert spent.max() <= app.budget + 1e-9
    last = actions[np.arange(len(trace)), ran.sum(axis=1) - 1]
    expected_cost = trace.losses[np.arange(len(trace)), last].sum() + app.cost_weight * spent.sum()
    assert ledger.cost == pytest.approx(expected_cost)

    # Change everything that did not run. Nothing that the policy sees or does may change.
    feedbacks = trace.feedbacks.copy()
    feedbacks[:, 1:][ran == 0] = len(trace.names[1])
    names = [[*column, "unobserved"] for column in trace.names]
    altered = StagedTrace(feedbacks, names, np.where(ran, trace.losses, 0.123))
    altered_ledger, altered_leases = replay_leases(altered, app, policy, label_delay=delay)
    assert altered_ledger == ledger
    assert [lease.decision for lease in altered_leases] == [lease.decision for lease in leases]
    assert not any("unobserved" in lease.feedback_names for lease in altered_leases)


@for_both_policies
def test_seeds_and_devices_repeat_and_differ(policy):
    trace, app = PROBE.draw(500, 0), PROBE.app

    def replay_actions(app, device="replay"):
        return [s.actions.tolist() for s in replay_leases(trace, app, policy, device=device)[1]]

    assert replay_actions(app) == replay_actions(app)
    assert replay_actions(app) == replay_actions(
        replace(app, actions=dict(reversed(app.actions.items())))
    )
    assert replay_actions(app) != replay_actions(replace(app, seed=1))
    assert replay_actions(app) != replay_actions(app, "other")


@for_both_policies
def test_a_config_change_retains_valid_statistics_and_explores_new_actions(policy):
    _, leases = replay_leases(PROBE.draw(5000, 0), PROBE.app, policy)
    learner = make_trained_learner(leases, PROBE.app, policy)
    problem = replace(PROBE.app, actions={"probe": 1, "day": 2, "new": 0.5}).build_problem()
    learner.adapt(problem, problem.get_arm_change(PROBE.app.build_problem()))
    plan = learner.decide(Now(5000))
    first = PlanExecutor(plan.rules, False, problem.actions, 0).find_rule((), "f0")
    assert "new" in (first.next, *first.explore)
    assert first.explore.get("day", 0) < 16
    assert "night" not in str(plan)


@for_both_policies
def test_a_long_one_sided_run_stays_finite_and_small(policy):
    rounds, app = 1_000_000, StagedApp(actions={"a": 1, "b": 2})
    losses = np.tile([1.0, 0.0], (rounds, 1))
    trace = StagedTrace(np.zeros((rounds, 3), np.uint8), [[""]] * 3, losses)
    with np.errstate(all="raise", under="ignore"):
        ledger, leases = replay_leases(trace, app, policy)
    assert ledger.cost < 0.003 * rounds
    early, late = (
        len(make_trained_learner(part, app, policy).save()) for part in (leases[:100], leases)
    )
    assert late < early + 200
