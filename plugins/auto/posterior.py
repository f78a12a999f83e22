"""Each arm's loss on this device: the device's own filters, combined with the fleet's prior."""

from math import exp, sqrt

import numpy as np

from armful.engine.core.arrays import Floats
from armful.plugins.auto import layout as at
from armful.plugins.auto.compilation import kernel
from armful.plugins.auto.contribution import ADVANTAGE_VARIANCE, MIN_LABEL_COUNT, SCALE_PRIOR_COUNT
from armful.plugins.auto.fleet_prior import update_prior
from armful.plugins.auto.layout import LOSS_MEAN, LOSS_VARIANCE, MEAN, PRECISION
from armful.plugins.auto.loss_moments import get_loss_scale, get_mean_loss

# The prior variance of the arms' means, and the default arm's prior advantage, in loss scales.
ARM_VARIANCE = 0.02
DEFAULT_ARM_ADVANTAGE = 0.08
# Much of the dispersion between devices is transient, and does not predict a device's future.
PERSISTENT_FRACTION = 0.5
# The fleet's weight rises from 0 to 1 as its share of the variance between arms crosses this range.
MIN_RELATEDNESS = 0.05
FULL_RELATEDNESS = 0.15
# The filters override the long-run posterior where the squared z-score of the difference is above:
OVERRIDE_THRESHOLD = 4.0
# Another arm must lead the default arm by this many standard deviations. A lone device has no
# prior that shrinks its estimates, so it needs more.
FLEET_MARGIN = 0.35
LONE_MARGIN = 1.0
# Where devices disagree, a lead over the first few hundred steps may be a phase of the data.
TRANSIENT_MARGIN = 0.7
TRANSIENT_STEPS = 500.0
# The switch cost, in loss units, that halves the variance which a rise in the losses adds.
SHIFT_SWITCH_COST = 2.5

# With this many labels, the arms in use are established, and an arm without evidence is untested.
ESTABLISHED_LABEL_COUNT = 1000.0


@kernel
def combine_with_fleet(
    device: Floats,
    arms: Floats,
    estimates: Floats,
    shared_device: Floats,
    fleet_arms: Floats,
    fleet_pairs: Floats,
    group_arms: Floats,
    group_pairs: Floats,
    posterior: Floats,
    summary: Floats,
) -> None:
    """Update `posterior`, which has the filters' forecast, and set the fleet fields of `summary`.

    `group_arms` has no rows if no other device is in this device's group.
    """
    arm_count, label_count = len(arms), device[at.TOTAL_LABEL_COUNT]
    scale = fleet_scale = get_loss_scale(device)
    if shared_device[at.SHARED_SCALE_WEIGHT] > 1e-6 and shared_device[at.SHARED_SCALE_SUM] > 0:
        fleet_scale = shared_device[at.SHARED_SCALE_SUM] / shared_device[at.SHARED_SCALE_WEIGHT]
        own_count = label_count if device[at.MAX_LOSS] > 0 else 0.0
        scale += (fleet_scale - scale) * SCALE_PRIOR_COUNT / (SCALE_PRIOR_COUNT + own_count)
    means, variances = np.zeros(arm_count), np.zeros(arm_count)
    if summary[at.DEFAULT_ARM] >= 0:
        means[int(summary[at.DEFAULT_ARM])] = -DEFAULT_ARM_ADVANTAGE
    arm_variance, device_variance, level = update_prior(
        fleet_arms, fleet_pairs, fleet_scale, ARM_VARIANCE, ADVANTAGE_VARIANCE, means, variances
    )
    if len(group_arms):
        group_variance, device_variance, level = update_prior(
            group_arms,
            group_pairs,
            fleet_scale,
            device_variance / 2,
            device_variance,
            means,
            variances,
        )
        arm_variance += group_variance

    # Devices without labels count only while this one has few, as at the start of a rollout.
    peer_count = shared_device[at.SHARED_DEVICE_COUNT]
    peer_count += max(0.0, summary[at.OTHER_DEVICE_COUNT] - peer_count) * exp(-label_count / 50)
    relatedness = arm_variance / (arm_variance + device_variance)
    weight = (relatedness - MIN_RELATEDNESS) / (FULL_RELATEDNESS - MIN_RELATEDNESS)
    weight = min(1.0, max(0.0, weight)) * (1 - 1 / (1 + peer_count * peer_count * peer_count))
    summary[at.FLEET_WEIGHT], summary[at.LOSS_SCALE] = weight, scale
    summary[at.LOSS_OFFSET] = level
    summary[at.LOSS_OFFSET_VARIANCE] = scale * scale / (shared_device[at.SHARED_LABEL_COUNT] + 1e-9)

    excess_variance = max(0.0, device_variance - ADVANTAGE_VARIANCE) * scale * scale
    summary[at.TRANSIENT_VARIANCE] = (
        weight * excess_variance * TRANSIENT_STEPS / (TRANSIENT_STEPS + summary[at.STEP])
    )
    device_variance *= PERSISTENT_FRACTION
    offset, total_weight = 0.0, 1e-12
    for arm in range(arm_count):
        precision = estimates[0, arm, PRECISION]
        precision /= 1 + precision * (device_variance + variances[arm])
        offset += precision * (estimates[0, arm, MEAN] / scale - means[arm])
        total_weight += precision
    offset /= total_weight
    filter_offset, total_weight = 0.0, 0.0
    for arm in range(arm_count):
        variance = device_variance + variances[arm]
        remaining = 1 / (1 + variance * estimates[0, arm, PRECISION])
        means[arm] += (1 - remaining) * (estimates[0, arm, MEAN] / scale - offset - means[arm])
        means[arm] *= scale
        posterior[at.FLEET_VARIANCE, arm] = variances[arm] * remaining * remaining * scale * scale
        variances[arm] = variance * remaining * scale * scale
        precision = (1e-6 + arms[arm, at.IS_INITIALIZED]) / posterior[LOSS_VARIANCE, arm]
        filter_offset += precision * (posterior[LOSS_MEAN, arm] - means[arm])
        total_weight += precision
    for arm in range(arm_count):
        filter_variance, filter_weight = posterior[LOSS_VARIANCE, arm], 1 - weight
        difference = posterior[LOSS_MEAN, arm] - filter_offset / total_weight - means[arm]
        threshold = OVERRIDE_THRESHOLD * filter_variance
        if arms[arm, at.LABEL_COUNT] and difference * difference > threshold:
            filter_weight = 1 - weight * threshold / (difference * difference)
        if not label_count:  # the filters have only their prior
            filter_weight = 0.0
        variance = variances[arm] + filter_weight * (filter_variance - variances[arm])
        posterior[LOSS_MEAN, arm] = means[arm] + filter_weight * difference
        posterior[LOSS_VARIANCE, arm] = variance
        posterior[at.PERSISTENCE, arm] *= variance / filter_variance
        posterior[at.FLEET_VARIANCE, arm] *= weight
        fleet_count = fleet_arms[arm, at.SHARED_ARM_LABEL_COUNT]
        posterior[at.EVIDENCE_COUNT, arm] = weight * fleet_count


@kernel
def estimate_loss_offset(device: Floats, arms: Floats, posterior: Floats, summary: Floats) -> None:
    """Estimate the absolute loss from recent labels, and widen `posterior` if it has risen."""
    count, residual = 1e-12, device[at.RECENT_LOSS_SUM]
    for arm in range(len(arms)):
        count += arms[arm, at.RECENT_COUNT]
        residual -= arms[arm, at.RECENT_COUNT] * posterior[LOSS_MEAN, arm]
    scale, mean = get_loss_scale(device), get_mean_loss(device)
    variance = (scale * scale - mean * mean) / count
    gain = count / (count + SCALE_PRIOR_COUNT * summary[at.FLEET_WEIGHT])
    summary[at.LOSS_OFFSET] += gain * (residual / count - summary[at.LOSS_OFFSET])
    summary[at.LOSS_OFFSET_VARIANCE] *= (1 - gain) * (1 - gain)
    summary[at.LOSS_OFFSET_VARIANCE] += gain * gain * variance

    # If the hosted arms have all become worse, the data has changed, and so may the other arms.
    rise = device[at.RECENT_LOSS_SUM] / count - mean
    added_variance = max(0.0, rise * abs(rise) - variance)
    added_variance *= 1 - summary[at.FLEET_WEIGHT]
    for arm in range(len(arms) if added_variance else 0):
        # The change may be brief, so it is no reason to load an expensive arm.
        cost = arms[arm, at.SWITCH_COST] / (SHIFT_SWITCH_COST * device[at.LOSS_UNIT])
        added = added_variance / ((1 + arms[arm, at.RECENT_COUNT]) * (1 + cost * cost))
        posterior[at.PERSISTENCE, arm] *= 1 + added / posterior[LOSS_VARIANCE, arm]
        posterior[LOSS_VARIANCE, arm] += added


@kernel
def mark_untested_arms(
    device: Floats, arms: Floats, fleet_label_count: float, posterior: Floats, summary: Floats
) -> None:
    """Set each arm's IS_UNTESTED and MARGIN. At least one arm is not untested."""
    default_arm, weight = int(summary[at.DEFAULT_ARM]), summary[at.FLEET_WEIGHT]
    label_count = device[at.TOTAL_LABEL_COUNT] + weight * fleet_label_count
    tested_count = 0
    for arm in range(len(arms)):
        posterior[at.EVIDENCE_COUNT, arm] += arms[arm, at.LABEL_COUNT]
        if posterior[at.EVIDENCE_COUNT, arm] >= MIN_LABEL_COUNT:
            arms[arm, at.IS_NEW] = 0.0
            tested_count += 1
        elif arms[arm, at.IS_NEW] or default_arm >= 0:
            posterior[at.IS_UNTESTED, arm] = 1.0
        elif label_count >= ESTABLISHED_LABEL_COUNT:
            posterior[at.IS_UNTESTED, arm] = posterior[at.EVIDENCE_COUNT, arm] < 1
    if default_arm >= 0:
        # A new version of the default arm is tested first, unless no other arm is tested either.
        if not tested_count or (
            label_count < ESTABLISHED_LABEL_COUNT and not arms[default_arm, at.IS_NEW]
        ):
            arms[default_arm, at.IS_NEW] = posterior[at.IS_UNTESTED, default_arm] = 0.0
        if not posterior[at.IS_UNTESTED, default_arm]:
            z_score = LONE_MARGIN + weight * (FLEET_MARGIN - LONE_MARGIN)
            for arm in range(len(arms)):
                if arm != default_arm:
                    variance = posterior[LOSS_VARIANCE, arm] + posterior[LOSS_VARIANCE, default_arm]
                    posterior[at.MARGIN, arm] = z_score * sqrt(variance)
                    posterior[at.MARGIN, arm] += TRANSIENT_MARGIN * sqrt(
                        summary[at.TRANSIENT_VARIANCE]
                    )
    elif not tested_count:
        new_count = 0.0
        for arm in range(len(arms)):
            new_count += arms[arm, at.IS_NEW]
        for arm in range(len(arms)):
            arms[arm, at.IS_NEW] *= new_count < len(arms)
            posterior[at.IS_UNTESTED, arm] = arms[arm, at.IS_NEW]
