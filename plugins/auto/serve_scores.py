"""The initial scores of a lease's serve rules: which arm serves each context, and which do not."""

from math import erfc, inf, log, sqrt

from armful.engine.core.arrays import Floats, Ints
from armful.plugins.auto import layout as at
from armful.plugins.auto.compilation import kernel
from armful.plugins.auto.loss_moments import (
    get_label_density,
    get_noise_variance,
    has_shadow_labels,
)
from armful.plugins.auto.scheduling import CANARY_SHARE, get_label_lag
from armful.plugins.auto.serve_rule_selector import DECAYS, get_rate_and_memory

# A context gets its own rule if another arm leads there by this many standard deviations of the
# deviation. Separate scores learn more slowly, so a tie is not enough.
CONTEXT_RULE_THRESHOLD = 0.15
# The served requests of an untested arm that may await their labels, with served-only labels.
MAX_PENDING_CANARY_COUNT = 10.0
# An arm's odds of serving are this many times the probability that it is the better one.
EXPLORATION_SHARE_FACTOR = 1.5

# Scores that set fixed shares are this many times the largest loss, so labels barely move them.
FIXED_SHARE_SCALE = 1000.0


@kernel
def compute_scores(
    device: Floats,
    arms: Floats,
    selected: Ints,
    rule: int,
    mix: Floats,
    means: Floats,
    variances: Floats,
    posterior: Floats,
    summary: Floats,
    scores: Floats,
) -> None:
    """Set `scores[0]` for the shared rule, and `scores[1 + context]` for contexts that need one.

    The other rows keep their NaN. Also set the rate and the decay in `summary`.
    """
    leader = selected[0]
    shared_weight = 1e-12
    for slot in range(len(selected)):
        scores[0, slot] = 1e-12 * posterior[at.LOSS_MEAN, selected[slot]]
    best_arm = leader
    for arm in selected:
        advantage = 0.0
        for context in range(len(mix)):
            advantage += mix[context] * (means[context, best_arm] - means[context, arm])
        if advantage > 0 and not posterior[at.IS_UNTESTED, arm]:
            best_arm = arm
    for context in range(len(mix)):
        has_own_rule = False
        for arm in selected:
            variance = variances[context, arm] - posterior[at.LOSS_VARIANCE, arm]
            variance += variances[context, best_arm] - posterior[at.LOSS_VARIANCE, best_arm]
            advantage = means[context, best_arm] - means[context, arm]
            is_better = advantage > CONTEXT_RULE_THRESHOLD * sqrt(max(0.0, variance))
            if context > 0 and is_better and not posterior[at.IS_UNTESTED, arm]:
                has_own_rule = True
        shared_weight += 0.0 if has_own_rule else mix[context]
        for slot in range(len(selected)):
            if has_own_rule:
                scores[1 + context, slot] = means[context, selected[slot]]
            else:
                scores[0, slot] += mix[context] * means[context, selected[slot]]
    for slot in range(len(selected)):
        scores[0, slot] /= shared_weight

    unit = device[at.LOSS_UNIT]
    rate, memory = get_rate_and_memory(rule, summary[at.STEP], unit)
    summary[at.SERVE_RATE], summary[at.SERVE_DECAY] = rate, DECAYS[rule]
    if not has_shadow_labels(device):
        summary[at.HAS_FIXED_SHARES] = 1.0
        summary[at.SERVE_RATE], summary[at.SERVE_DECAY] = 1 / (FIXED_SHARE_SCALE * unit), 1.0
    for row in range(len(scores)):
        if scores[row, 0] == scores[row, 0]:
            best_slot = 0
            for slot in range(len(selected)):
                is_eligible = not posterior[at.IS_UNTESTED, selected[slot]]
                is_better = scores[row, slot] < scores[row, best_slot]
                if is_eligible and (is_better or posterior[at.IS_UNTESTED, selected[best_slot]]):
                    best_slot = slot
            if has_shadow_labels(device):
                _set_shadow_scores(
                    device, arms, selected, best_slot, memory, posterior, summary, scores[row]
                )
            else:
                _set_share_scores(
                    device,
                    selected,
                    best_slot,
                    variances[max(0, row - 1)],
                    posterior,
                    summary,
                    scores[row],
                )


@kernel
def _set_shadow_scores(
    device: Floats,
    arms: Floats,
    selected: Ints,
    best_slot: int,
    memory: float,
    posterior: Floats,
    summary: Floats,
    scores: Floats,
) -> None:
    """Convert expected losses to `scores`. An arm that may not serve yet is in shadow."""
    best_loss, noise = scores[best_slot], get_noise_variance(device)
    has_evidence = posterior[at.EVIDENCE_COUNT, selected[best_slot]] > 0
    for slot in range(len(selected)):
        arm = selected[slot]
        is_shadow = posterior[at.IS_UNTESTED, arm] > 0
        is_shadow = is_shadow or (has_evidence and posterior[at.EVIDENCE_COUNT, arm] == 0)
        if summary[at.DEFAULT_ARM] >= 0 and arm != summary[at.DEFAULT_ARM]:
            # An arm that is not the best may serve once the serve rule has shown a gain from it.
            threshold = 2 * sqrt(noise * (arms[arm, at.PARTNER_COUNT] + 1))
            is_shadow = is_shadow or arms[arm, at.PARTNER_SAVING] < threshold
        scores[slot] = memory * (scores[slot] - best_loss)
        if is_shadow and slot != best_slot:
            scores[slot] = inf


@kernel
def _set_share_scores(
    device: Floats,
    selected: Ints,
    best_slot: int,
    variances: Floats,
    posterior: Floats,
    summary: Floats,
    scores: Floats,
) -> None:
    """Convert expected losses to `scores` that give each arm a share of the requests.

    With served-only labels, an arm must serve to be scored. Its share follows the probability that
    it is better than the best arm.
    """
    best_loss, best_arm = scores[best_slot], selected[best_slot]
    pending_steps = get_label_lag(device, summary) + summary[at.LEASE_STEPS]
    pending_steps += 4 / get_label_density(device)
    canary_odds = max(CANARY_SHARE, MAX_PENDING_CANARY_COUNT / pending_steps)
    for slot in range(len(selected)):
        arm = selected[slot]
        deviation = sqrt(variances[arm] + variances[best_arm])
        probability = erfc((scores[slot] - best_loss) / (deviation * sqrt(2))) / 2
        odds = min(1.0, EXPLORATION_SHARE_FACTOR * probability)
        if arm == summary[at.EXPLORED_ARM]:
            odds = 1.0
        if posterior[at.IS_UNTESTED, arm]:
            odds = min(odds, canary_odds)
        scores[slot] = -FIXED_SHARE_SCALE * device[at.LOSS_UNIT] * log(odds) if odds > 1e-4 else inf
        if slot != best_slot:
            scores[slot] += 1e-9 * device[at.LOSS_UNIT]
    scores[best_slot] = 0.0
