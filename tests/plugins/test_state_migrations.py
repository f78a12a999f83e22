"""Policy state that release 0.1.0 saved opens, and continues as that release did.

For each policy, `data/format_1_states.json` has what 0.1.0 produced with the functions below: its
state after 40 leases, the last decision with its encoded note, and a digest of the next 40.
"""

import json
from base64 import b64decode
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from armful import Decision, Now, Observation, Plan, StagedApp, StagedObservation
from armful.adapters.policies import find_policy
from armful.engine.hosting.app import HostingApp
from armful.engine.sessions.learner import Learner
from armful.plugins import armful_policies

SAMPLES = json.loads((Path(__file__).parent / "data" / "format_1_states.json").read_text())


def make_app(name):
    if find_policy(name).kind == "staged":
        return StagedApp(actions={"a": 1, "b": 2, "c": 3}, stages=2, cost_weight=0.01, policy=name)
    return HostingApp(arms=tuple("abcd"), feedback_cost=1.0, horizon=20_000, policy=name)


def make_observation(decision, step):
    rng, offsets = np.random.default_rng(step), np.arange(decision.steps)
    if isinstance(decision, Plan):
        actions = np.array([rng.permutation(3)[:2] for _ in offsets])
        feedbacks = rng.integers(2, size=(len(offsets), 3))
        losses = rng.random(actions.shape) * (1 + actions * feedbacks[:, :2]) / 3
        names = tuple("abc"), ("no", "yes")
        return StagedObservation(decision, step, offsets, actions, feedbacks, losses, *names, True)
    table = rng.random((len(offsets), 4)) * [1, 0.9, 0.6, 0.8]
    requested = np.array(decision.full_feedback_at, np.int64)
    losses = table[:, list(decision.arms)]
    return Observation(decision, step, offsets, losses, requested, table[requested], True)


def run_leases(learner, pending, step):
    """Deliver each lease's labels after the next decision. Return a digest and the last lease."""
    digest = sha256()
    for _ in range(40):
        decision = learner.decide(Now(step + (pending.steps if pending else 0)))
        if pending:
            learner.observe(make_observation(pending, step))
            step += pending.steps
        pending = decision
        choices = getattr(decision, "arms", None) or [
            (rule.ran, rule.feedback, rule.next, rule.explore) for rule in decision.rules
        ]
        digest.update(json.dumps([decision.steps, choices]).encode())
    return digest.hexdigest(), pending, step


def test_every_built_in_policy_has_a_sample():
    assert {"auto", *SAMPLES} == set(armful_policies())  # `auto` has tests of its own


@pytest.mark.parametrize("name", SAMPLES)
def test_format_1_state_continues_with_the_same_decisions(name):
    sample, app = SAMPLES[name], make_app(name)
    policy, problem = find_policy(name), app.build_problem()
    migrated = Learner(policy, app, problem, "d1", b64decode(sample["state"]))
    started = Learner(policy, app, problem, "d1")
    run_leases(started, None, 0)
    assert vars(migrated.policy).keys() == vars(started.policy).keys()

    learner = Learner(policy, app, problem, "d1", migrated.save())
    pending = (Plan if policy.kind == "staged" else Decision)(**sample["decision"])
    pending = replace(pending, note=learner.decode_note(b64decode(sample["note"])))
    assert run_leases(learner, pending, sample["step"])[0] == sample["digest"]
