"""A small randomized holdout, which keeps savings measurable when a policy drops the default arm.

A device's steps are divided into cycles, and one window of each cycle is drawn from its seed.
During that window the default arm is scored: in shadow if labels cover the hosted arms, and
otherwise by serving it, for a shorter window.
"""

from collections.abc import Sequence
from math import ceil, inf

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from armful.engine.hosting.decision import Decision, Observation, ServeRule
from armful.engine.hosting.problem import Problem
from armful.engine.metrics import Sampling, Stratum
from armful.engine.protocol.serve_rule import hash_offset

# In steps. All three are multiplied by the default arm's switch cost if that is above 1, so that a
# window's two downloads cost at most 0.002 per step. The last cycle length repeats.
CYCLE_STEPS = (1000, 2000, 4000, 8000)
SHADOW_WINDOW_STEPS = 250
SERVING_WINDOW_STEPS = 50

_MAX_UNPAIRED_LABELS = 20
_SEED_SALT = 0x5BD1E995  # keeps these draws apart from those of the serve rule


class _Window(Struct, frozen=True):
    cycle: int
    start: int
    end: int
    odds_against: float


class Holdout(Struct, omit_defaults=True):
    """One device's holdout state. It is stored with the session."""

    active_cycle: int = -1
    """The latest cycle in whose window a decision was overridden."""
    unpaired_label_count: int = 0
    """Consecutive labels that scored one arm while several were hosted."""

    def observe(self, observation: Observation) -> None:
        """Note whether labels cover the hosted arms. Call it for all that the policy observes."""
        losses = observation.losses
        if losses.shape[1] > 1 and len(losses):
            is_paired = losses.size - np.count_nonzero(np.isnan(losses)) > len(losses)
            self.unpaired_label_count = 0 if is_paired else self.unpaired_label_count + len(losses)

    def apply(
        self,
        decision: Decision,
        problem: Problem,
        step: int,
        device_seed: int,
        may_override: bool = True,
    ) -> tuple[Decision, Stratum | None]:
        """Return the decision to issue at the device's `step`, and its stratum.

        `decision` is validated, and so is the result. With `may_override` false, as under a pin,
        the decision is only classified. The stratum is None without a default arm.
        """
        default_arm = problem.default_arm
        if default_arm is None:
            return decision, None
        seed = (device_seed ^ _SEED_SALT) & 0xFFFFFFFF
        stratum = Stratum(problem.arms[default_arm], Sampling.DIRECT, step, seed >> 8)
        has_paired_labels = self.unpaired_label_count < _MAX_UNPAIRED_LABELS
        is_scored = default_arm in decision.arms and (
            has_paired_labels or _serves_only(decision, default_arm)
        )
        ranked = sorted(zip(decision.serve.scores, range(len(decision.arms)), strict=True))
        others = [decision.arms[slot] for _, slot in ranked if decision.arms[slot] != default_arm]
        if not may_override or not others:
            sampling = Sampling.DIRECT if is_scored else Sampling.UNMEASURED
            return decision, replace(stratum, sampling=sampling)

        is_paired = has_paired_labels and problem.is_feasible((default_arm, others[0]))
        window = _find_window(
            step,
            seed,
            SHADOW_WINDOW_STEPS if is_paired else SERVING_WINDOW_STEPS,
            max(1, ceil(problem.switch_costs[default_arm])),
        )
        # A policy may keep the default arm because the holdout has loaded it. To leave those
        # steps out of the sample would select on the outcome.
        if is_scored and not (window.start <= step and window.cycle == self.active_cycle):
            return decision, stratum
        reference_arm = problem.arms[others[0]] if is_paired else None
        if step < window.start:
            stratum = replace(stratum, sampling=Sampling.CONTROL, reference_arm=reference_arm)
            return _truncate_lease(decision, window.start - step), stratum

        self.active_cycle = window.cycle
        if not is_scored:
            arms = tuple(problem.select_feasible_arms([default_arm, *others]))
            decision = _replace_arms(decision, arms, default_arm, is_paired)
        return _truncate_lease(decision, window.end - step), Stratum(
            stratum.default_arm,
            Sampling.HOLDOUT,
            step,
            stratum.replicate_seed + window.cycle,
            reference_arm,
            window.odds_against,
        )


def _serves_only(decision: Decision, arm: int) -> bool:
    """Return whether `arm` serves every step, given that no label changes the scores."""
    slot = decision.arms.index(arm)
    for rule in (decision.serve, *decision.serve_by_context.values()):
        scores = rule.scores
        is_fixed_leader = rule.rate == inf and not rule.carry
        if scores.index(min(scores)) != slot:
            return False
        if not is_fixed_leader and scores.count(inf) < len(scores) - 1:
            return False
    return True


def _find_window(step: int, seed: int, window_steps: int, scale: int) -> _Window:
    """Return the first window that ends after `step`."""
    window_steps *= scale
    *first_lengths, last_length = (length * scale for length in CYCLE_STEPS)
    repeats = max(0, (step - sum(first_lengths)) // last_length)
    cycle = repeats and len(first_lengths) + repeats
    cycle_start = repeats and sum(first_lengths) + repeats * last_length
    while True:
        length = first_lengths[cycle] if cycle < len(first_lengths) else last_length
        window_count = length // window_steps
        start = cycle_start + (hash_offset(seed, cycle) * window_count >> 32) * window_steps
        if step < start + window_steps:
            return _Window(cycle, start, start + window_steps, window_count - 1.0)
        cycle, cycle_start = cycle + 1, cycle_start + length


def _truncate_lease(decision: Decision, max_steps: int) -> Decision:
    if decision.steps <= max_steps:
        return decision
    offsets = [offset for offset in decision.full_feedback_at if offset < max_steps]
    return replace(decision, steps=max_steps, full_feedback_at=offsets)


def _replace_arms(
    decision: Decision, arms: Sequence[int], default_arm: int, is_shadow: bool
) -> Decision:
    """Return `decision` for `arms`, without its note. `default_arm` is in shadow or serves."""

    def convert_rule(rule: ServeRule) -> ServeRule:
        scores = dict(zip(decision.arms, rule.scores, strict=True))
        lowest = min(rule.scores)
        # Where a context's leader has lost its slot, the default arm serves in its place.
        is_leader_kept = any(scores.get(arm) == lowest for arm in arms)
        scores[default_arm] = inf if is_leader_kept else lowest
        return replace(rule, scores=tuple(scores[arm] for arm in arms))

    if is_shadow:
        rule = convert_rule(decision.serve)
        by_context = {name: convert_rule(r) for name, r in decision.serve_by_context.items()}
    else:
        rule = ServeRule(scores=tuple(0.0 if arm == default_arm else inf for arm in arms))
        by_context = {}
    return replace(decision, arms=arms, serve=rule, serve_by_context=by_context, note=None)
