"""Each arm's loss in each context: its overall loss plus a deviation.

A deviation is the sum of a fleet-wide part and a part specific to the device. Each part has a
spike-and-slab prior for each arm, so an irrelevant context leaves the estimates nearly unchanged.
"""

from math import exp, log

import numpy as np

from armful.engine.core.arrays import Floats
from armful.plugins.auto import layout as at
from armful.plugins.auto.compilation import kernel
from armful.plugins.auto.contribution import compute_deviations
from armful.plugins.auto.layout import DEVIATION_SUM, DEVIATION_WEIGHT

# The variance of a deviation, relative to the squared loss scale, for an arm that does not depend
# on the context and for one that does, and the prior probability of the latter.
SPIKE_VARIANCE = 0.0005
SLAB_VARIANCE = 0.2
SLAB_PROBABILITY = 0.1
SLAB_PRIOR_COUNT = 3.0
# The part of a fleet-wide deviation's variance by which a device is expected to differ from it.
DEVICE_FRACTION = 0.1
# A Gaussian with the mixture's variance overstates the value of exploring, so it is discounted.
VARIANCE_DISCOUNT = 0.5
# The fleet's mix of contexts counts as this many of the device's own labels.
MIX_PRIOR_COUNT = 5.0
SWEEP_COUNT = 4


@kernel
def compute_context_posterior(
    estimates: Floats,
    contexts: Floats,
    fleet_arms: Floats,
    fleet_pairs: Floats,
    fleet_contexts: Floats,
    summary: Floats,
    mix: Floats,
    means: Floats,
    variances: Floats,
) -> None:
    """Set the `mix` of contexts, and the deviations' `means` and `variances` by context and arm.

    `fleet_contexts` covers the device's `contexts`, followed by those that only the fleet has seen.
    """
    context_count, arm_count = means.shape
    scale, fleet_weight = summary[at.LOSS_SCALE], summary[at.FLEET_WEIGHT]
    fleet_total = total = 1e-12
    for context in range(context_count):
        for arm in range(arm_count):
            mix[context] = max(mix[context], fleet_contexts[context, arm, at.CONTEXT_SHARE])
        fleet_total += mix[context]
    for context in range(context_count):
        mix[context] *= MIX_PRIOR_COUNT / fleet_total
        if context < len(contexts):
            mix[context] += contexts[context, at.CONTEXT_COUNT]
        total += mix[context]
    for context in range(context_count):
        mix[context] /= total

    if fleet_weight:
        _estimate_fleet_deviations(fleet_arms, fleet_pairs, fleet_contexts, means, variances)
    own = np.zeros((context_count, arm_count, at.SHARED_CONTEXT_FIELD_COUNT))
    for context in range(context_count):
        if context < len(contexts):
            compute_deviations(estimates, context, scale, 0.0, own[context])
        offset, total_weight = 0.0, 1e-12
        for arm in range(arm_count):
            means[context, arm] *= fleet_weight
            variances[context, arm] *= fleet_weight
            offset += own[context, arm, DEVIATION_WEIGHT] * means[context, arm]
            total_weight += own[context, arm, DEVIATION_WEIGHT]
        for arm in range(arm_count):
            expected = means[context, arm] - offset / total_weight
            own[context, arm, DEVIATION_SUM] -= own[context, arm, DEVIATION_WEIGHT] * expected

    prior_variances = _estimate_variances(own, SLAB_PROBABILITY * (1 - 0.9 * fleet_weight))
    for context in range(context_count):
        for arm in range(arm_count):
            precision = 1 / (variances[context, arm] + prior_variances[arm])
            variance = 1 / (precision + own[context, arm, DEVIATION_WEIGHT])
            mean = means[context, arm] + variance * own[context, arm, DEVIATION_SUM]
            means[context, arm] = scale * mean
            # The deviation of a context that is nearly all of the mix is nearly zero.
            variances[context, arm] = (
                scale * scale * variance * (1 - mix[context]) * VARIANCE_DISCOUNT
            )


@kernel
def _estimate_fleet_deviations(
    fleet_arms: Floats,
    fleet_pairs: Floats,
    fleet_contexts: Floats,
    means: Floats,
    variances: Floats,
) -> None:
    """Set `means` and `variances` to the prior that the fleet gives for a device's deviations.

    A device measures an arm's deviation relative to the other arms that it has hosted. Gauss-Seidel
    sweeps add their deviations back, assuming that arms are paired alike in all contexts.
    """
    context_count, arm_count = means.shape
    corrected = np.zeros((context_count, arm_count, at.SHARED_CONTEXT_FIELD_COUNT))
    prior_variances = np.zeros(arm_count)
    for sweep in range(SWEEP_COUNT):
        for arm in range(arm_count):
            fraction, total_pairing = 1.0, 1e-12
            if len(fleet_pairs):
                fraction = fleet_arms[arm, at.CONTRAST_WEIGHT] / (
                    fleet_arms[arm, at.WEIGHT_SUM] + 1e-9
                )
            for other in range(len(fleet_pairs)):
                total_pairing -= min(0.0, fleet_pairs[arm, other, 0])
            for context in range(context_count):
                weight = (
                    max(0.0, fleet_contexts[context, arm, DEVIATION_WEIGHT]) * fraction * fraction
                )
                partner_sum = 0.0
                for other in range(len(fleet_pairs) if sweep and weight else 0):
                    partner_sum -= min(0.0, fleet_pairs[arm, other, 0]) * means[context, other]
                total = fleet_contexts[context, arm, DEVIATION_SUM] * fraction
                total += weight * partner_sum / total_pairing
                corrected[context, arm, DEVIATION_WEIGHT] = weight
                corrected[context, arm, DEVIATION_SUM] = total
                variance = prior_variances[arm] / (1 + weight * prior_variances[arm])
                means[context, arm] = variance * total
                variances[context, arm] = variance + DEVICE_FRACTION * prior_variances[arm]
        if sweep % 2 == 0:
            prior_variances = _estimate_variances(corrected, SLAB_PROBABILITY)


@kernel
def _estimate_variances(deviations: Floats, prior_probability: float) -> Floats:
    """Return the posterior mean of the variance of each arm's `deviations`."""
    context_count, arm_count, _ = deviations.shape
    ratios, variances = np.empty(arm_count), np.empty(arm_count)
    slab_count, total_count = SLAB_PRIOR_COUNT * prior_probability, SLAB_PRIOR_COUNT
    for arm in range(arm_count):
        log_ratio = information = 0.0
        for context in range(context_count):
            weight = deviations[context, arm, DEVIATION_WEIGHT]
            if weight > 1e-9:
                total = deviations[context, arm, DEVIATION_SUM]
                spike, slab = 1 + weight * SPIKE_VARIANCE, 1 + weight * SLAB_VARIANCE
                log_ratio += total * total * (SLAB_VARIANCE / slab - SPIKE_VARIANCE / spike)
                log_ratio -= log(slab / spike)
                information = max(information, 1 - 1 / slab)
        ratios[arm] = exp(min(log_ratio / 2, 50.0))
        odds = ratios[arm] * prior_probability / (1 - prior_probability)
        slab_count += information * odds / (1 + odds)
        total_count += information
    for arm in range(arm_count):
        odds = ratios[arm] * slab_count / (total_count - slab_count)
        variances[arm] = SPIKE_VARIANCE + SLAB_VARIANCE * odds / (1 + odds)
    return variances
