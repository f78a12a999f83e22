"""One decision: compute the posterior, select the arms, and choose how to explore and to serve."""

from math import inf, nan

import numpy as np

from armful.engine.core.arrays import Floats, Ints
from armful.plugins.auto import layout as at
from armful.plugins.auto import scheduling
from armful.plugins.auto import value_of_information as values
from armful.plugins.auto.arm_selection import (
    can_add_arm,
    compute_displaced_gain,
    fill_slots,
    select_leader,
)
from armful.plugins.auto.compilation import entry_point, kernel
from armful.plugins.auto.context_posterior import compute_context_posterior
from armful.plugins.auto.credibility import compute_peer_limits
from armful.plugins.auto.kalman_filter import forecast_losses
from armful.plugins.auto.loss_moments import (
    get_label_density,
    get_loss_scale,
    get_mean_loss,
    get_noise_variance,
    has_shadow_labels,
)
from armful.plugins.auto.posterior import (
    combine_with_fleet,
    estimate_loss_offset,
    mark_untested_arms,
)
from armful.plugins.auto.serve_rule_selector import select_rule
from armful.plugins.auto.serve_scores import compute_scores

# What a lone device learns is expected to be useful for this many steps, plus a part of its age.
HORIZON_STEPS = 6000.0
HORIZON_PER_STEP = 0.2
# A hosted arm that saves this many loss scales per step blocks exploration in its slot. Other arms
# are then probed in that slot, and their value is raised, since they may also replace the leader.
MIN_DISPLACED_GAIN = 0.08
DISPLACED_BENEFIT = 2.5


@entry_point(
    "f8[::1], f8[:, ::1], f8[:, :, ::1], f8[:, :, ::1], f8[:, ::1], i8[::1], "
    "f8[::1], f8[:, ::1], f8[:, :, ::1], f8[:, ::1], f8[:, :, ::1], f8[:, :, ::1], "
    "f8[::1]"
)
def plan_lease(
    device: Floats,
    arms: Floats,
    filters: Floats,
    estimates: Floats,
    contexts: Floats,
    hosted_arms: Ints,
    shared_device: Floats,
    fleet_arms: Floats,
    fleet_pairs: Floats,
    group_arms: Floats,
    group_pairs: Floats,
    fleet_contexts: Floats,
    summary: Floats,
) -> tuple[Ints, Floats, Floats]:
    """Return the arms to host, their scores (see `compute_scores`) and the posterior.

    `summary` has the scalar inputs, and receives the scalar outputs.
    """
    arm_count, step = len(arms), summary[at.STEP]
    posterior = np.zeros((at.POSTERIOR_FIELD_COUNT, arm_count))
    summary[at.NOISE_EXPONENT], summary[at.DRIFT_RATE] = forecast_losses(
        filters,
        device,
        get_noise_variance(device),
        HORIZON_STEPS + HORIZON_PER_STEP * step,
        posterior,
    )
    summary[at.LOSS_SCALE] = get_loss_scale(device)
    summary[at.MAX_PEER_WEIGHT], summary[at.MAX_PEER_LOSS] = compute_peer_limits(
        fleet_arms, summary[at.OTHER_DEVICE_COUNT]
    )
    if summary[at.OTHER_DEVICE_COUNT]:
        combine_with_fleet(
            device,
            arms,
            estimates,
            shared_device,
            fleet_arms,
            fleet_pairs,
            group_arms,
            group_pairs,
            posterior,
            summary,
        )
    estimate_loss_offset(device, arms, posterior, summary)
    mark_untested_arms(device, arms, shared_device[at.SHARED_LABEL_COUNT], posterior, summary)

    context_count = max(1, len(fleet_contexts))
    mix = np.zeros(context_count)
    means, variances = np.zeros((context_count, arm_count)), np.zeros((context_count, arm_count))
    if context_count > 1:
        compute_context_posterior(
            estimates,
            contexts,
            fleet_arms,
            fleet_pairs,
            fleet_contexts,
            summary,
            mix,
            means,
            variances,
        )
    else:
        mix[0] = 1.0
    for context in range(context_count):
        for arm in range(arm_count):
            means[context, arm] += posterior[at.LOSS_MEAN, arm] + posterior[at.MARGIN, arm]
            variances[context, arm] += posterior[at.LOSS_VARIANCE, arm]

    is_hosted, selected = np.zeros(arm_count), np.zeros(arm_count, np.int64)
    for arm in hosted_arms:
        is_hosted[arm] = 1.0
    values.compute_prices(device, arms, is_hosted, posterior, summary)
    leader = select_leader(arms, mix, means, posterior, summary, selected)
    values.compute_information_values(device, arms, leader, posterior, summary)
    can_pair = np.zeros(arm_count)
    selected[0] = leader
    count = min(1, arm_count)  # not a literal, for which Numba would compile each callee again
    multiplier = values.get_fleet_multiplier(summary)
    may_displace = multiplier > 1
    displaced_gain = inf
    if may_displace:
        displaced_gain = compute_displaced_gain(hosted_arms, leader, mix, means, posterior, summary)
        if displaced_gain < MIN_DISPLACED_GAIN * summary[at.LOSS_SCALE]:
            displaced_gain = inf
    for arm in range(arm_count):
        can_pair[arm] = can_add_arm(arms, selected, count, arm, summary)
        improvement = 0.0
        if summary[at.FEEDBACK_COST] >= 0 or may_displace or not can_pair[arm]:
            for context in range(context_count):
                gap = means[context, arm] - means[context, leader]
                variance = variances[context, arm] + variances[context, leader]
                improvement += mix[context] * values.compute_improvement(
                    device, arms, posterior, arm, gap, variance
                )
        fleet_fraction = posterior[at.FLEET_VARIANCE, arm] / posterior[at.LOSS_VARIANCE, arm]
        improvement *= 1 + (multiplier - 1) * fleet_fraction
        if can_pair[arm] and may_displace:
            improvement *= DISPLACED_BENEFIT
        posterior[at.INFORMATION_VALUE, arm] *= improvement * (arm != leader)
        gap = max(0.0, posterior[at.LOSS_MEAN, arm] - posterior[at.LOSS_MEAN, leader])
        if can_pair[arm] and has_shadow_labels(device):
            gap = inf if is_hosted[arm] else displaced_gain
        elif can_pair[arm]:
            gap = inf if is_hosted[arm] else displaced_gain + gap / 2
        posterior[at.PROBE_COST_RATE, arm] = gap

    summary[at.LEADER] = leader
    explored_arm = _plan_exploration(device, arms, is_hosted, can_pair, leader, posterior, summary)
    if explored_arm >= 0:
        if can_pair[explored_arm]:
            selected[1], count = explored_arm, count + 1
        else:
            selected[0] = explored_arm
    if selected[0] != leader:  # a probe adds only the fallback arm
        summary[at.SLOT_COUNT] = 1.0
    count = fill_slots(
        device, arms, is_hosted, mix, means, variances, posterior, summary, selected, count
    )
    selected = selected[:count]
    for selected_arm in selected:
        if not is_hosted[selected_arm]:
            arms[selected_arm, at.HOSTED_FROM] = step
        arms[selected_arm, at.HOSTED_UNTIL] = step + summary[at.LEASE_STEPS]

    scores = np.empty((1 + context_count, count))
    for row in range(len(scores)):
        for slot in range(count):
            scores[row, slot] = nan
    rule = select_rule(device, shared_device, summary)
    compute_scores(device, arms, selected, rule, mix, means, variances, posterior, summary, scores)
    if selected[0] != leader and not has_shadow_labels(device):
        for row in range(len(scores)):
            for slot in range(count if scores[row, 0] == scores[row, 0] else 0):
                scores[row, slot] = inf if slot else 0.0
    return selected, scores, posterior


@kernel
def _plan_exploration(
    device: Floats,
    arms: Floats,
    is_hosted: Floats,
    can_pair: Floats,
    leader: int,
    posterior: Floats,
    summary: Floats,
) -> int:
    """Set the purpose, length and feedback count of the lease. Return an arm to explore, or -1."""
    step, unit = summary[at.STEP], device[at.LOSS_UNIT]
    steps, lag = (
        scheduling.compute_lease_steps(device, summary),
        scheduling.get_label_lag(device, summary),
    )
    summary[at.LEASE_STEPS], summary[at.EXPLORED_ARM] = steps, -1.0
    feedback_cost, feedback_ratio = summary[at.FEEDBACK_COST], 0.0
    trial_arm = scheduling.find_due_trial(device, arms, can_pair, summary)
    is_labelled = device[at.LABELLED_UNTIL] > 0 and lag * get_label_density(device) < 4
    if not (summary[at.HAS_NEW_LABELS] or is_labelled):
        summary[at.PURPOSE] = at.WAIT
        # Full feedback may be the only source of labels.
        is_long = lag > scheduling.MAX_LEASE_STEPS
        summary[at.FEEDBACK_COUNT] = (
            is_long and 0 <= feedback_cost < steps * get_mean_loss(device) / 3
        )
        return -1
    if feedback_cost >= 0:
        noise = get_noise_variance(device)
        value = values.compute_feedback_value(noise, leader, is_hosted, posterior)
        feedback_ratio = value / (feedback_cost + 1e-9 * unit)
        # Feedback that is still in transit has part of the same information.
        feedback_ratio /= 1 + min(1.0, 3 * lag / steps)

    arm, purpose = trial_arm, at.TRIAL
    exploration_steps = scheduling.get_exploration_steps(device)
    if arm < 0:
        arm = scheduling.find_due_audit(device, arms, can_pair, leader, posterior, summary)
        purpose = at.AUDIT
    if arm < 0:
        costs, return_cost = np.empty(len(arms)), arms[leader, at.SWITCH_COST]
        is_overridden = False
        for index in range(len(arms)):
            # A pin or a daily cap that refused the last decision would refuse a probe too.
            is_refused = arms[index, at.HOSTED_UNTIL] == step > 0 and not is_hosted[index]
            is_overridden = is_overridden or is_refused
            if index != leader and summary[at.SLOT_COUNT] > 1:
                return_cost += is_hosted[index] * arms[index, at.SWITCH_COST]
        for index in range(len(arms)):
            costs[index] = (1 - is_hosted[index]) * (arms[index, at.SWITCH_COST] + return_cost)
            is_waiting = posterior[at.IS_UNTESTED, index] and arms[index, at.NEXT_TRIAL_STEP] > step
            if is_waiting or is_overridden or posterior[at.PROBE_COST_RATE, index] == inf:
                costs[index] = inf
        arm, exploration_steps, ratio = values.find_best_probe(
            device, leader, costs, steps, posterior, summary[at.NOISE_EXPONENT]
        )
        purpose = at.PROBE
        if ratio <= max(1.0, feedback_ratio):
            # Adjacent steps are correlated, so at most one in ten is requested.
            summary[at.FEEDBACK_COUNT] = int(min(feedback_ratio, 1 + steps / 10))
            return -1

    if posterior[at.IS_UNTESTED, arm]:
        wait = lag
        if not can_pair[arm]:
            exploration_steps = scheduling.get_canary_steps(device)
            wait = 2 * lag
            if (
                posterior[at.LOSS_MEAN, arm] > posterior[at.LOSS_MEAN, leader]
                and arms[arm, at.IS_NEW]
            ):
                wait = max(wait, exploration_steps / scheduling.CANARY_SHARE)
        elif not has_shadow_labels(device):
            exploration_steps, wait = steps, 0.0
        arms[arm, at.NEXT_TRIAL_STEP] = step + exploration_steps + wait
    arms[arm, at.IS_AUDITED] = purpose == at.AUDIT
    summary[at.PURPOSE], summary[at.EXPLORED_ARM] = purpose, arm
    summary[at.LEASE_STEPS] = int(exploration_steps)
    return arm
