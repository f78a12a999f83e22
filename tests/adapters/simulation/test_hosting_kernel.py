"""Replay serves the same arms as the client, under late, sparse and partial labels."""

from math import inf, isnan

import numpy as np
import pytest

from armful.adapters.client.arm_selector import ArmSelector
from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.hosting import replay_hosting
from armful.adapters.simulation.settings import SimulationSettings
from armful.adapters.traces.trace import Trace
from armful.engine.hosting.app import HostingApp
from armful.engine.hosting.decision import Decision, ServeRule
from armful.engine.hosting.policy import Policy
from armful.engine.protocol.messages import HostingDecisionMessage, ServeRuleMessage
from armful.engine.sessions.learner import derive_device_seed, derive_lease_seed

ARMS = ("a", "b", "c", "d")
CONTEXTS = ("", "day", "night")


class RandomDecisions(Policy):
    def decide(self, now):
        rng = self.rng
        arms = now.hosted
        if not arms or rng.random() < 0.5:
            arms = rng.permutation(len(ARMS))[: rng.integers(1, 4)].tolist()

        def draw_rule():
            scores = np.where(rng.random(len(arms)) < 0.2, inf, rng.random(len(arms)))
            scores[rng.integers(len(arms))] = rng.random()
            rate, decay = rng.choice([inf, 0.0, 3.0]), rng.choice([1.0, 0.8])
            return ServeRule(rate, decay, scores, carry=rng.random() < 0.7)

        by_context = {name: draw_rule() for name in ("day", "night", "fog") if rng.random() < 0.5}
        return Decision(arms, rng.integers(1, 12), draw_rule(), serve_by_context=by_context)


def encode_decision(decision, seed):
    names = [ARMS[arm] for arm in decision.arms]

    def encode_rule(rule):
        scores = dict(zip(names, rule.scores, strict=True))
        shadow = [name for name in names if scores[name] == inf]
        rate = None if rule.rate == inf else rule.rate
        return ServeRuleMessage(rate, rule.decay, scores, rule.carry, seed, shadow)

    return HostingDecisionMessage(
        id=1,
        epoch="",
        steps=decision.steps,
        loss_range=(0.0, 1.0),
        arms=names,
        active=names[0],
        full_feedback_at=[],
        serve=encode_rule(decision.serve),
        capacity=3,
        serve_by_context={c: encode_rule(r) for c, r in decision.serve_by_context.items()},
    )


@pytest.mark.parametrize("seed", range(40))
def test_replay_serves_what_the_client_serves(seed):
    rng = np.random.default_rng(seed)
    trace = Trace(ARMS, rng.random((400, 4)), rng.integers(3, size=400), CONTEXTS)
    settings = SimulationSettings(
        label_delay=int(rng.choice([0, 1, 8, 30])),
        label_rate=float(rng.choice([1.0, 0.5])),
        observe="served" if seed % 5 == 0 else "hosted",
    )
    leases, app = [], HostingApp(arms=ARMS, capacity=3, seed=seed)
    replay_fleet({"x": trace}, app, RandomDecisions, settings, lambda _, x: leases.append(x))

    selector, labels = None, {}
    for decision_id, lease in enumerate(leases, 1):
        lease_seed = derive_lease_seed(derive_device_seed(seed, "x"), decision_id)
        selector = ArmSelector(encode_decision(lease.decision, lease_seed), selector)
        rows = dict(zip(lease.observation.offsets, lease.observation.losses, strict=True))
        for offset in range(lease.steps):
            step = lease.start + offset
            context = CONTEXTS[trace.contexts[step]] or None
            assert selector.choose_arm(offset, context) == ARMS[lease.served[offset]], step
            if offset in rows:
                scored = zip(selector.arms, rows[offset], strict=True)
                labels[step] = {arm: loss for arm, loss in scored if not isnan(loss)}, context
            if label := labels.pop(step - settings.label_delay, None):
                selector.apply_losses(*label)


def test_a_late_label_counts_if_it_covers_the_arms_hosted_at_its_arrival():
    class Alternating(Policy):
        def decide(self, now):
            return Decision((0, 2) if now.step == 5 else (0, 1), 5)

    trace = Trace(ARMS, np.tile([1.0, 0.0, 0.0, 0.0], (15, 1)))
    assert replay_hosting(trace, HostingApp(arms=ARMS), Alternating, label_delay=8).loss == 11
