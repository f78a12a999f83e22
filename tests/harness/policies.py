"""Helpers for tests that drive a hosting policy, directly or through replay."""

import numpy as np

from armful.adapters.policies.lookup import find_policy
from armful.adapters.simulation.hosting import find_best_fixed_arm, replay_hosting
from armful.adapters.traces.trace import Trace
from armful.engine.core.policy import Now
from armful.engine.hosting.app import HostingApp
from armful.engine.hosting.decision import Observation
from armful.engine.sessions.learner import Learner


def build_arm_names(count):
    return tuple(f"arm{arm}" for arm in range(count))


def build_trace(losses):
    losses = np.asarray(losses, float)
    return Trace(build_arm_names(losses.shape[1]), losses)


def build_observation(decision, losses=(), *, offsets=None, feedback=(), final=True, start=0):
    losses = np.array(losses, float).reshape(-1, len(decision.arms))
    offsets = np.arange(len(losses)) if offsets is None else np.array(offsets, np.int64)
    feedback = np.array(feedback, float) if len(feedback) else np.empty((0, 0))
    feedback_offsets = np.array(decision.full_feedback_at[: len(feedback)], np.int64)
    return Observation(decision, start, offsets, losses, feedback_offsets, feedback, final)


class Device:
    """Drives one learner, and tracks the step and the hosted arms."""

    def __init__(self, policy, arms=4, **settings):
        arms = build_arm_names(arms) if isinstance(arms, int) else arms
        self.app = HostingApp(arms=arms, policy=policy, **settings)
        self.learner = Learner(find_policy(policy), self.app, self.app.build_problem(), "test")
        self.step, self.hosted = 0, ()

    @property
    def policy(self):
        return self.learner.policy

    def decide(self):
        decision = self.learner.decide(Now(self.step, self.hosted))
        self.step += decision.steps
        self.hosted = decision.arms
        return decision

    def run(self, losses, steps):
        """Run `steps` steps on which each arm has a constant loss, and return the decisions."""
        losses, decisions, end = np.array(losses, float), [], self.step + steps
        while (start := self.step) < end:
            decision = self.decide()
            hosted = losses[list(decision.arms)][None].repeat(decision.steps, 0)
            feedback = losses[None].repeat(len(decision.full_feedback_at), 0)
            feedback_offsets = np.array(decision.full_feedback_at, np.int64)
            offsets = np.arange(decision.steps)
            self.learner.observe(
                Observation(decision, start, offsets, hosted, feedback_offsets, feedback, True)
            )
            decisions.append(decision)
        return decisions

    def reload(self):
        policy, saved = type(self.policy), self.learner.save()
        self.learner = Learner(policy, self.app, self.learner.problem, "test", saved)

    def reconfigure(self, app):
        problem = app.build_problem()
        change = problem.get_arm_change(self.learner.problem)
        self.learner.adapt(problem, change)
        kept = (change.renumber(arm) for arm in self.hosted)
        self.app, self.hosted = app, tuple(arm for arm in kept if arm is not None)


def find_most_served_arm(decisions):
    """Return the arm with the lowest initial score in most of the steps of `decisions`."""
    first = [d.arms[int(np.argmin(d.serve.scores))] for d in decisions]
    return int(np.bincount(first, [d.steps for d in decisions]).argmax())


class Replay:
    """One replay, step by step: the hosted arms, the served arm and full feedback."""

    def __init__(self, trace, policy, *, label_delay=0, device="replay", **settings):
        trace = trace if isinstance(trace, Trace) else build_trace(trace)
        app = HostingApp(arms=trace.arms, policy=policy, **settings)
        self.hosted = np.zeros((len(trace), len(trace.arms)), bool)
        self.served = np.empty(len(trace), int)
        self.has_feedback = np.zeros(len(trace), bool)
        self.decisions = []
        self.ledger = replay_hosting(
            trace,
            app,
            find_policy(policy),
            device=device,
            label_delay=label_delay,
            on_lease=self._record_lease,
        )
        self.regret = self.ledger.cost - find_best_fixed_arm(trace, app)[1]

    def _record_lease(self, lease):
        start, decision, served = lease.start, lease.decision, lease.served
        self.decisions.append(decision)
        self.hosted[start : start + len(served), list(decision.arms)] = True
        self.served[start : start + len(served)] = served
        for offset in decision.full_feedback_at:
            if offset < len(served):
                self.has_feedback[start + offset] = True

    @property
    def actions(self):
        return np.column_stack([self.hosted, self.served, self.has_feedback])


def compute_probabilities(episodic_policy):
    weights = episodic_policy.compute_weights()
    return weights / weights.sum()
