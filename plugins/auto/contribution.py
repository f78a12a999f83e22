"""A device's fleet statistics: its own estimates, as additive terms of a linear model.

The terms compare arms within the device, relative to its loss scale, so a device with hard inputs
makes no arm look worse. Every weight saturates, so no label rate lets one device dominate.
"""

from math import sqrt

import numpy as np

from armful.engine.core.arrays import Floats
from armful.plugins.auto import layout as at
from armful.plugins.auto.compilation import entry_point, kernel
from armful.plugins.auto.credibility import compute_factor
from armful.plugins.auto.layout import MEAN, PRECISION
from armful.plugins.auto.loss_moments import get_loss_scale

# Variances between devices, relative to the squared loss scale: of an arm's advantage, and of the
# mean loss. Their reciprocals are the largest weights that a device can have.
ADVANTAGE_VARIANCE = 0.02
LEVEL_VARIANCE = 0.06
MAX_ADVANTAGE = 2.0
# Bounds on the part of a context deviation's noise that remains after centering.
MIN_NOISE_FRACTION = 0.4
MIN_INFORMATIVE_FRACTION = 0.02
# The variance between devices of a context deviation.
DEVIATION_VARIANCE = 0.01

# An arm with fewer labels is untested. One device supplies at most half of another's requirement.
MIN_LABEL_COUNT = 12.0
MAX_SHARED_LABEL_COUNT = 500.0
MAX_SHARED_RULE_COUNT = 300.0
SCALE_PRIOR_COUNT = 20.0


@entry_point(
    "f8[::1], f8[:, ::1], f8[:, :, ::1], f8[:, ::1], f8[::1], f8[:, ::1], "
    "f8[:, :, ::1], f8[:, :, ::1], f8, f8"
)
def compute_contribution(
    device: Floats,
    arms: Floats,
    estimates: Floats,
    contexts: Floats,
    shared_device: Floats,
    shared_arms: Floats,
    shared_pairs: Floats,
    shared_contexts: Floats,
    max_weight: float,
    max_loss: float,
) -> None:
    """Fill the `shared_` arrays, which are zero. `shared_pairs` may have no rows."""
    scale, label_count = get_loss_scale(device), device[at.TOTAL_LABEL_COUNT]
    shared_device[at.SHARED_DEVICE_COUNT] = 1.0
    shared_device[at.SHARED_LABEL_COUNT] = min(label_count, MAX_SHARED_LABEL_COUNT)
    if device[at.MAX_LOSS] > 0:
        shared_device[at.SHARED_SCALE_WEIGHT] = label_count / (label_count + SCALE_PRIOR_COUNT)
        shared_device[at.SHARED_SCALE_SUM] = shared_device[at.SHARED_SCALE_WEIGHT] * scale
    rule_weight = MAX_SHARED_RULE_COUNT / (MAX_SHARED_RULE_COUNT + device[at.RULE_LABEL_COUNT])
    shared_device[at.SHARED_RULE_COUNT] = rule_weight * device[at.RULE_LABEL_COUNT]
    for rule in range(at.RULE_COUNT):
        excess = device[at.RULE_LOSSES + rule] - device[at.RULE_LOSSES]
        shared_device[at.SHARED_RULE_LOSSES + rule] = rule_weight * excess / scale

    weights = np.empty(len(arms))
    total_weight, mean_sum, recent_count = 1e-12, 0.0, 1e-12
    for arm in range(len(arms)):
        precision = estimates[0, arm, PRECISION]
        weights[arm] = precision / (1 + precision * ADVANTAGE_VARIANCE)
        total_weight += weights[arm]
        mean_sum += weights[arm] * estimates[0, arm, MEAN]
        recent_count += arms[arm, at.RECENT_COUNT]
    level_weight = recent_count / (1 + recent_count * LEVEL_VARIANCE)
    for arm in range(len(arms)):
        weight = weights[arm]
        if weight == 0:
            continue
        advantage = _clip((estimates[0, arm, MEAN] - mean_sum / total_weight) / scale)
        contrast_weight = weight * (1 - weight / total_weight)
        arm_level_weight = level_weight * arms[arm, at.RECENT_COUNT] / recent_count
        fields = shared_arms[arm]
        fields[at.WEIGHT_SUM] = weight
        fields[at.ADVANTAGE_SUM] = weight * advantage
        fields[at.ADVANTAGE_SQUARES] = weight * advantage * advantage
        fields[at.CONTRAST_WEIGHT] = contrast_weight
        fields[at.CONTRAST_WEIGHT_SQUARES] = contrast_weight * weight
        fields[at.SAMPLING_VARIANCE_SUM] = contrast_weight / estimates[0, arm, PRECISION]
        fields[at.LEVEL_WEIGHT] = arm_level_weight
        fields[at.LEVEL_SUM] = arm_level_weight * device[at.RECENT_LOSS_SUM] / recent_count
        fields[at.SHARED_ARM_LABEL_COUNT] = min(arms[arm, at.LABEL_COUNT], MIN_LABEL_COUNT / 2)
        fields[at.DIAGONAL] = sqrt(contrast_weight * weight) + arm_level_weight
        for other in range(len(shared_pairs)):
            term = arm_level_weight * arms[other, at.RECENT_COUNT] / recent_count
            term -= weight * weights[other] / total_weight
            if other == arm:
                fields[at.DIAGONAL] = weight + term
            else:
                shared_pairs[arm, other, 0] = term

    total_count = 1e-12
    for context in range(len(shared_contexts)):
        total_count += contexts[context, at.CONTEXT_COUNT]
    for context in range(len(shared_contexts)):
        fields = shared_contexts[context]
        compute_deviations(estimates, context, scale, DEVIATION_VARIANCE, fields)
        for arm in range(len(arms)):
            fields[arm, at.CONTEXT_SHARE] = contexts[context, at.CONTEXT_COUNT] / total_count
    factor = compute_factor(shared_arms, max_weight, max_loss)
    if factor < 1:
        for values in (
            shared_device,
            shared_arms.ravel(),
            shared_pairs.ravel(),
            shared_contexts.ravel(),
        ):
            for index in range(len(values)):
                values[index] *= factor


@kernel
def compute_deviations(
    estimates: Floats, context: int, scale: float, added_variance: float, fields: Floats
) -> None:
    """Set `fields[arm]` to the weighted difference that `context` makes to each arm's advantage."""
    total_weight, deviation_sum = 1e-12, 0.0
    for arm in range(len(fields)):
        precision = estimates[1 + context, arm, PRECISION]
        weight = precision / (1 + precision * added_variance)
        fields[arm, at.DEVIATION_WEIGHT] = weight
        total_weight += weight
        deviation_sum += weight * (estimates[1 + context, arm, MEAN] - estimates[0, arm, MEAN])
    for arm in range(len(fields)):
        deviation = estimates[1 + context, arm, MEAN] - estimates[0, arm, MEAN]
        deviation = _clip((deviation - deviation_sum / total_weight) / scale)
        # Subtracting the arm's overall mean and the context's mean removes part of the noise.
        precision = estimates[1 + context, arm, PRECISION]
        fraction = 1 - fields[arm, at.DEVIATION_WEIGHT] / total_weight
        fraction *= 1 - precision / (estimates[0, arm, PRECISION] + 1e-12)
        if fraction < MIN_INFORMATIVE_FRACTION:
            precision = 0.0
        weight = precision / (max(fraction, MIN_NOISE_FRACTION) + precision * added_variance)
        fields[arm, at.DEVIATION_WEIGHT], fields[arm, at.DEVIATION_SUM] = weight, weight * deviation


@kernel
def _clip(advantage: float) -> float:
    return min(MAX_ADVANTAGE, max(-MAX_ADVANTAGE, advantage))
