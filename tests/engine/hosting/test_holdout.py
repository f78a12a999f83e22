from math import inf

import numpy as np
import pytest

from armful.engine.hosting.app import Arm, HostingApp
from armful.engine.hosting.decision import Decision, ServeRule
from armful.engine.hosting.holdout import Holdout
from armful.engine.metrics import Sampling

ARMS = ("default", "day", "night")
PROBLEM = HostingApp(arms=ARMS, default_arm="default").build_problem()
RULE = ServeRule(scores=(1.0, 0.0))


def run_holdout(decision, problem=PROBLEM, step_count=1000, seed=0, holdout=None, **options):
    """Return each issued decision and its stratum, for a policy that repeats `decision`."""
    holdout, step, issued = holdout or Holdout(), 0, []
    while step < step_count:
        issued.append(
            holdout.apply(problem.validate_decision(decision), problem, step, seed, **options)
        )
        assert problem.validate_decision(issued[-1][0]) == issued[-1][0]
        step += issued[-1][0].steps
    return issued


def get_held_out(issued):
    return [decision for decision, stratum in issued if stratum.sampling is Sampling.HOLDOUT]


def test_the_default_arm_replaces_the_worst_arm_in_shadow():
    by_context = {"day": ServeRule(scores=(0.0, 1.0))}
    issued = run_holdout(Decision((1, 2), 5000, RULE, note="n", serve_by_context=by_context))
    (decision,) = get_held_out(issued)
    assert (decision.arms, decision.serve.scores, decision.note) == ((0, 2), (inf, 0.0), None)
    assert decision.serve_by_context["day"].scores == (0.0, 1.0)
    assert {(d.note, s.reference_arm) for d, s in issued if d is not decision} == {("n", "night")}


def test_with_served_only_labels_the_default_arm_serves_a_shorter_window():
    decision = Decision((1, 2), 5000, RULE)
    (serving,) = get_held_out(run_holdout(decision, holdout=Holdout(unpaired_label_count=99)))
    assert serving.serve.scores == (0.0, inf)
    assert serving.steps < get_held_out(run_holdout(decision))[0].steps


def test_decisions_stay_unchanged_where_no_holdout_is_needed_or_allowed():
    for arms, may_override, expected in [
        ((0, 1), True, Sampling.DIRECT),
        ((1, 2), False, Sampling.UNMEASURED),
    ]:
        issued = run_holdout(Decision(arms, 100), may_override=may_override)
        assert {(d.arms, d.steps, s.sampling) for d, s in issued} == {(arms, 100, expected)}
    without_default = HostingApp(arms=ARMS).build_problem()
    assert {stratum for _, stratum in run_holdout(Decision((1, 2), 100), without_default)} == {None}


@pytest.mark.parametrize("switch_cost", [0.01, 1, 30])
def test_the_holdout_is_small_and_its_weights_represent_the_other_steps(switch_cost):
    app = HostingApp(arms=ARMS, default_arm="default", switch_cost=switch_cost)
    issued = run_holdout(Decision((1, 2), 100_000), app.build_problem(), 3_000_000)
    step_count = sum(decision.steps for decision, _ in issued)
    windows = get_held_out(issued)
    assert sum(window.steps for window in windows) / step_count < 0.06
    assert 2 * switch_cost * len(windows) / step_count < 0.0005
    represented = sum(d.steps * (1 + s.weight) for d, s in issued if s.weight)
    assert represented == pytest.approx(step_count, rel=0.1)


def test_every_window_is_equally_likely():
    starts = [
        next(s.start for _, s in run_holdout(Decision((1, 2), 5000), seed=seed) if s.weight)
        for seed in range(1000)
    ]
    _, counts = np.unique(starts, return_counts=True)
    assert len(counts) > 2
    assert counts == pytest.approx(counts.mean(), rel=0.3)


def test_the_holdout_respects_the_memory_budget():
    arms = (Arm("default", size_mb=8), Arm("day", size_mb=1), Arm("night", size_mb=4))
    problem = HostingApp(arms=arms, default_arm="default").build_problem(memory_mb=10)
    (decision,) = get_held_out(run_holdout(Decision((1, 2), 5000, RULE), problem))
    assert (decision.arms, decision.serve.scores) == ((0, 1), (0.0, inf))
