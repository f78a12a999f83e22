"""The wire form of a hosting decision."""

from collections.abc import Sequence
from math import inf

from armful.engine.hosting.app import Arm, HostingApp
from armful.engine.hosting.decision import Decision, ServeRule
from armful.engine.hosting.problem import Problem
from armful.engine.protocol.messages import (
    SHADOW_WIRE_SCORE,
    HostingDecisionMessage,
    Model,
    ServeRuleMessage,
)
from armful.engine.protocol.serve_rule import choose_slot


def build_decision_message(
    decision: Decision,
    problem: Problem,
    app: HostingApp,
    *,
    decision_id: int,
    epoch: str,
    seed: int,
    fallback: Arm | None,
    memory_mb: float | None,
    allow_carry: bool,
) -> HostingDecisionMessage:
    """Return the message for `decision`. `seed` is the seed of the device's random draws."""
    names = [problem.arms[arm] for arm in decision.arms]
    arms = [app.arms_by_name[name] for name in names]
    if fallback and fallback not in arms:
        arms.append(fallback)
    rule = decision.serve
    return HostingDecisionMessage(
        id=decision_id,
        epoch=epoch,
        steps=decision.steps,
        loss_range=app.loss_range,
        arms=names,
        active=names[choose_slot(rule.scores, rule.rate, seed, 0)],
        full_feedback_at=list(decision.full_feedback_at),
        serve=_build_rule_message(rule, names, seed, allow_carry),
        capacity=problem.max_capacity,
        models=[Model(arm.name, arm.uri, arm.sha256) for arm in arms if arm.version],
        serve_by_context={
            context: _build_rule_message(context_rule, names, seed, allow_carry)
            for context, context_rule in decision.serve_by_context.items()
        },
        fallback=fallback.name if fallback else None,
        memory_mb=memory_mb,
        sizes_mb={arm.name: arm.size_mb for arm in arms if arm.size_mb is not None},
    )


def _build_rule_message(
    rule: ServeRule, names: Sequence[str], seed: int, allow_carry: bool
) -> ServeRuleMessage:
    scores = dict(zip(names, rule.scores, strict=True))
    shadow = [name for name, score in scores.items() if score == inf]
    scores.update(dict.fromkeys(shadow, SHADOW_WIRE_SCORE))
    rate = None if rule.rate == inf else rule.rate
    return ServeRuleMessage(rate, rule.decay, scores, rule.carry and allow_carry, seed, shadow)
