"""Daily caps on the downloads and full feedback that a device is asked for."""

from collections.abc import Sequence
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from armful.engine.hosting.app import HostingApp
from armful.engine.hosting.decision import Decision, ServeRule
from armful.engine.hosting.problem import Problem

_SECONDS_PER_DAY = 86400


class DailyUsage(Struct, omit_defaults=True):
    """One device's usage on one UTC day."""

    day: int = 0
    switches: int = 0
    feedback_requests: int = 0

    def apply_limits(
        self,
        decision: Decision,
        hosted: Sequence[int],
        problem: Problem,
        app: HostingApp,
        now: float,
    ) -> Decision:
        """Return the closest feasible decision within the day's limits, and count its usage."""
        # The day only advances, so that setting the clock back grants no second allowance.
        if (day := int(now // _SECONDS_PER_DAY)) > self.day:
            self.day, self.switches, self.feedback_requests = day, 0, 0
        free_arms = {*hosted, problem.fallback_arm}
        if app.max_switches_per_day is not None:
            # A device with nothing to serve gets one arm regardless.
            allowed_count = max(app.max_switches_per_day - self.switches, 0 if hosted else 1)
            new_arms = [arm for arm in decision.arms if arm not in free_arms]
            new_arms.sort(key=decision.list_shadow_arms().__contains__)
            if denied_arms := new_arms[allowed_count:]:
                decision = _replace_denied_arms(decision, denied_arms, hosted, problem)
        if app.max_feedback_per_day is not None:
            allowed_count = max(app.max_feedback_per_day - self.feedback_requests, 0)
            decision = replace(decision, full_feedback_at=decision.full_feedback_at[:allowed_count])
        self.switches += sum(arm not in free_arms for arm in decision.arms)
        self.feedback_requests += len(decision.full_feedback_at)
        return decision


def _replace_denied_arms(
    decision: Decision, denied_arms: Sequence[int], hosted: Sequence[int], problem: Problem
) -> Decision:
    """Return `decision` with hosted arms instead of `denied_arms`, and without its note."""
    shadow_arms = decision.list_shadow_arms()
    kept_arms = [arm for arm in decision.arms if arm not in denied_arms]
    replacement_arms = [arm for arm in hosted if arm not in kept_arms][: len(denied_arms)]
    if all(arm in shadow_arms for arm in kept_arms):
        candidates = replacement_arms + kept_arms  # a serving arm has priority for memory
    else:
        candidates = kept_arms + replacement_arms
    arms = problem.select_feasible_arms(candidates)

    def convert_rule(rule: ServeRule) -> ServeRule:
        previous = dict(zip(decision.arms, rule.scores, strict=True))
        worst_score = max(score for score in rule.scores if score < inf)
        scores = tuple(previous.get(arm, worst_score) for arm in arms)
        return replace(rule, scores=scores if min(scores) < inf else (0.0,) * len(arms), carry=True)

    return replace(
        decision,
        arms=arms,
        serve=convert_rule(decision.serve),
        serve_by_context={name: convert_rule(r) for name, r in decision.serve_by_context.items()},
        note=None,
    )
