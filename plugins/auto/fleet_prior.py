"""The prior that other devices give for each arm, from a Gaussian random-effects model.

An arm's advantage on a device is its mean over the devices plus a deviation. The variances of both
are estimated from the statistics (empirical Bayes). All are relative to the loss scale.
"""

import numpy as np

from armful.engine.core.arrays import Floats
from armful.plugins.auto import layout as at
from armful.plugins.auto.compilation import kernel
from armful.plugins.auto.contribution import ADVANTAGE_VARIANCE

# The initial variance estimates count as this many arms, and this many comparisons on a device.
ARM_VARIANCE_PRIOR_COUNT = 3.0
DEVICE_VARIANCE_PRIOR_COUNT = 10.0
MIN_DEVICE_VARIANCE = 0.005
SWEEP_COUNT = 4


@kernel
def update_prior(
    shared_arms: Floats,
    shared_pairs: Floats,
    scale: float,
    arm_variance: float,
    device_variance: float,
    means: Floats,
    variances: Floats,
) -> tuple[float, float, float]:
    """Update the prior `means` and `variances` of the arms, in place, with shared statistics.

    `arm_variance` is the initial estimate of the variance of the true means around `means`, and
    `device_variance` that of a device's deviation. Return both estimates, and the loss that
    corresponds to a mean of 0. `scale` is the devices' mean loss scale.
    """
    arm_count = len(means)
    level_weight, level_sum, advantage_sum = 1e-12, 0.0, 0.0
    for arm in range(arm_count):
        level_weight += shared_arms[arm, at.LEVEL_WEIGHT]
        level_sum += shared_arms[arm, at.LEVEL_SUM]
        advantage_sum += shared_arms[arm, at.ADVANTAGE_SUM]
    # Comparisons with arms that this device cannot run are attributed to one unknown arm.
    unknown_weights, shifts = np.empty(arm_count), np.zeros(arm_count)
    inflations, precisions = np.empty(arm_count), np.empty(arm_count)
    unknown_weight, unknown_sum, level = 0.0, -advantage_sum, level_sum / scale
    for arm in range(arm_count):
        arm_level_weight = shared_arms[arm, at.LEVEL_WEIGHT]
        row_sum = shared_arms[arm, at.DIAGONAL] - arm_level_weight
        for other in range(len(shared_pairs)):
            row_sum += shared_pairs[arm, other, 0]
        unknown_weights[arm] = max(0.0, row_sum)
        unknown_weight += unknown_weights[arm]
        unknown_sum += unknown_weights[arm] * means[arm]
        level -= arm_level_weight * means[arm]
        precision = (
            shared_arms[arm, at.DIAGONAL] - arm_level_weight * arm_level_weight / level_weight
        )
        precisions[arm], inflations[arm] = max(0.0, precision), 1.0

    for iteration in range(2):
        for _ in range(SWEEP_COUNT):  # Gauss-Seidel, with the mean loss eliminated
            for arm in range(arm_count):
                arm_level_weight = shared_arms[arm, at.LEVEL_WEIGHT]
                prior_precision = inflations[arm] / arm_variance
                residual = (
                    shared_arms[arm, at.ADVANTAGE_SUM] + shared_arms[arm, at.LEVEL_SUM] / scale
                )
                residual -= arm_level_weight * level / level_weight
                residual += unknown_weights[arm] * unknown_sum / (unknown_weight + 1 / arm_variance)
                residual -= (
                    shared_arms[arm, at.DIAGONAL] * means[arm] + prior_precision * shifts[arm]
                )
                for other in range(len(shared_pairs)):
                    residual -= shared_pairs[arm, other, 0] * means[other]
                change = residual / (precisions[arm] + prior_precision)
                means[arm] += change
                shifts[arm] += change
                level -= arm_level_weight * change
                unknown_sum += unknown_weights[arm] * change
        if iteration:
            break
        # Method of moments: each variance is the dispersion that sampling noise does not explain.
        shift_squares = ARM_VARIANCE_PRIOR_COUNT * arm_variance
        informed_count = ARM_VARIANCE_PRIOR_COUNT
        total_weight = DEVICE_VARIANCE_PRIOR_COUNT / (ADVANTAGE_VARIANCE + device_variance)
        squares = total_weight * device_variance
        for arm in range(arm_count):
            weight = shared_arms[arm, at.CONTRAST_WEIGHT]
            squares += shared_arms[arm, at.ADVANTAGE_SQUARES]
            squares -= shared_arms[arm, at.SAMPLING_VARIANCE_SUM]
            squares -= means[arm] * shared_arms[arm, at.ADVANTAGE_SUM]
            squares += (
                (arm_variance - means[arm] * shifts[arm]) * weight / (1 + weight * arm_variance)
            )
            total_weight += weight
            shift_squares += shifts[arm] * shifts[arm]
            informed_count += precisions[arm] / (precisions[arm] + 1 / arm_variance)
        arm_variance = shift_squares / informed_count
        device_variance = max(MIN_DEVICE_VARIANCE, squares / total_weight)
        # The weights assumed ADVANTAGE_VARIANCE, so they are corrected for the estimate.
        for arm in range(arm_count):
            weight = shared_arms[arm, at.CONTRAST_WEIGHT_SQUARES]
            weight /= shared_arms[arm, at.CONTRAST_WEIGHT] + 1e-6
            inflations[arm] = max(0.7, 1 + (device_variance - ADVANTAGE_VARIANCE) * weight)

    for arm in range(arm_count):
        remaining = 1 / (1 + arm_variance * precisions[arm] / inflations[arm])
        variances[arm] = remaining * (arm_variance + remaining * variances[arm])
    return arm_variance, device_variance, scale * level / level_weight
