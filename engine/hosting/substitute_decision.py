"""The decisions of a device that is pinned, or whose policy has failed."""

from collections.abc import Sequence
from math import inf

from msgspec.structs import replace

from armful.engine.hosting.decision import Decision, ServeRule
from armful.engine.hosting.problem import Problem

_LEASE_STEPS = 500
_RECENT_LEADER_RULE = ServeRule(decay=0.99, carry=True)


def build_pinned_decision(arms: Sequence[int], problem: Problem) -> Decision:
    """Return a decision that hosts `arms` and serves the one with the lowest recent loss."""
    return problem.validate_decision(Decision(arms, _LEASE_STEPS, _RECENT_LEADER_RULE))


def build_holding_decision(
    previous: Decision | None, hosted: Sequence[int], shadow: Sequence[int], problem: Problem
) -> Decision:
    """Return a decision that changes as little as possible, and keeps `shadow` arms in shadow."""
    if previous and tuple(previous.arms) == tuple(hosted):
        context_rules = {
            context: replace(rule, carry=True)
            for context, rule in previous.serve_by_context.items()
        }
        rule = replace(previous.serve, carry=True)
        decision = Decision(hosted, _LEASE_STEPS, rule, serve_by_context=context_rules)
    elif len(hosted) > len(shadow):
        scores = [inf if arm in shadow else 0.0 for arm in hosted]
        decision = Decision(hosted, _LEASE_STEPS, replace(_RECENT_LEADER_RULE, scores=scores))
    else:
        arms = range(problem.capacity) if problem.default_arm is None else [problem.default_arm]
        decision = Decision(arms, _LEASE_STEPS, _RECENT_LEADER_RULE)
    return problem.validate_decision(decision)
