"""The checks of a hosting decision that do not depend on the problem."""

from math import inf, isfinite
from operator import index

from armful.engine.core.policy import MAX_LEASE
from armful.engine.hosting.decision import Decision, ServeRule
from armful.engine.protocol.errors import InvalidDecisionError
from armful.engine.protocol.messages import MAX_CONTEXT_LENGTH, MAX_CONTEXTS


def normalize_decision(decision: Decision) -> Decision:
    """Return `decision` with plain Python values, or raise `InvalidDecisionError`."""
    if not isinstance(decision, Decision):
        raise InvalidDecisionError(f"decide() must return a Decision, not {decision!r}")
    try:
        arms = tuple(map(index, decision.arms))
        steps = index(decision.steps)
        offsets = [*decision.full_feedback_at]
        if offsets:
            offsets = sorted(set(map(index, offsets)))
        label_limit = None if decision.label_limit is None else index(decision.label_limit)
        rule = _normalize_rule(decision.serve, len(arms))
        context_rules = {}
        for context, context_rule in decision.serve_by_context.items():
            context_rules[_validate_context(context)] = _normalize_rule(context_rule, len(arms))
    except (TypeError, ValueError, AttributeError) as error:
        raise InvalidDecisionError(
            "arms and full_feedback_at must be lists of whole numbers, steps a whole number, "
            f"serve a ServeRule of numbers and serve_by_context a dict of those: {error}"
        ) from None
    if not 0 < steps <= MAX_LEASE:
        raise InvalidDecisionError(f"steps must be from 1 to {MAX_LEASE}, not {steps}")
    if offsets and (offsets[0] < 0 or offsets[-1] >= steps):
        raise InvalidDecisionError(f"full_feedback_at must be from 0 to {steps - 1}, not {offsets}")
    if label_limit is not None and not 0 < label_limit < 2**31:
        raise InvalidDecisionError(f"label_limit must be positive or None, not {label_limit}")
    if len(context_rules) > MAX_CONTEXTS:
        raise InvalidDecisionError(
            f"serve_by_context may have at most {MAX_CONTEXTS} contexts, not {len(context_rules)}"
        )
    return Decision(arms, steps, rule, offsets, decision.note, context_rules, label_limit)


def _validate_context(context: str) -> str:
    if not isinstance(context, str) or not 0 < len(context) <= MAX_CONTEXT_LENGTH:
        raise InvalidDecisionError(
            f"a key of serve_by_context must be text of 1 to {MAX_CONTEXT_LENGTH} characters, "
            f"not {context!r}. Steps with no context use serve"
        )
    return str(context)


def _normalize_rule(rule: ServeRule, arm_count: int) -> ServeRule:
    scores = tuple(map(float, rule.scores)) or (0.0,) * arm_count
    rule = ServeRule(float(rule.rate), float(rule.decay), scores, bool(rule.carry))
    if len(scores) != arm_count or not (isfinite(sum(scores)) or _has_valid_shadow(scores)):
        raise InvalidDecisionError(
            "serve.scores must be one finite number per arm, or SHADOW for some of the arms, "
            f"not {scores}"
        )
    if not (rule.rate >= 0 and 0 <= rule.decay <= 1):
        raise InvalidDecisionError(f"serve needs rate >= 0 and decay from 0 to 1, not {rule}")
    return rule


def _has_valid_shadow(scores: tuple[float, ...]) -> bool:
    serving_scores = [score for score in scores if score != inf]
    return bool(serving_scores) and isfinite(sum(serving_scores))
