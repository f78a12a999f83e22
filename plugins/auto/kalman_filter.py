"""A bank of Kalman filters that track each arm's loss on one device, weighted by likelihood.

A loss is the sum of the arm's component, a component that all arms share, and noise. A component
is a persistent level plus a mean-reverting drift. Covariances between components are dropped after
each update, which keeps the state linear in the arms. Variances are relative to the noise variance.
"""

from math import exp, inf, log, sqrt

import numpy as np

from armful.engine.core.arrays import Floats, Ints
from armful.plugins.auto import layout as at
from armful.plugins.auto.compilation import kernel
from armful.plugins.auto.layout import (
    COVARIANCE,
    DRIFT,
    DRIFT_VARIANCE,
    FILTER_COUNT,
    LEVEL,
    LEVEL_VARIANCE,
    SHARED,
)

# The mean of n labels has a noise variance of n^-exponent. The first two filters model independent
# steps, without and with drift. The others model autocorrelated errors, as on most real traces:
# there the exponent is from 0.8 down to 0.25, and a lower one comes with more drift.
NOISE_EXPONENTS = (1.0, 1.0, 0.75, 0.5, 0.3)
DRIFT_VARIANCES = (0.0, 0.1, 0.01, 0.1, 0.6)
DRIFT_STEPS = (1.0, 8000.0, 8000.0, 4000.0, 2000.0)
# The arms' levels differ by about half of the noise's standard deviation.
PRIOR_VARIANCE = 0.3
# A level gains this variance each time that the device's age grows by a factor of e.
LEVEL_PROCESS_VARIANCE = 0.002
# The noise that all arms share, relative to an arm's own.
SHARED_NOISE = 0.25
# The filters are approximate models, so their likelihoods are tempered and heavy-tailed.
LIKELIHOOD_TEMPERING = 0.5
DEGREES_OF_FREEDOM = 5.0
# An audit with an error of this many standard deviations indicates that the arm has changed.
CHANGE_THRESHOLD = 2.5


def create_filters(arm_count: int) -> Floats:
    """Return the filters' prior state."""
    filters = np.zeros((FILTER_COUNT, arm_count + 1, at.FILTER_FIELD_COUNT))
    filters[:, :, LEVEL_VARIANCE] = PRIOR_VARIANCE
    filters[:, SHARED, LEVEL_VARIANCE] = 100.0
    filters[:, :, DRIFT_VARIANCE] = np.array(DRIFT_VARIANCES)[:, None]
    return filters


@kernel
def forecast_losses(
    filters: Floats, device: Floats, noise: float, horizon: float, posterior: Floats
) -> tuple[float, float]:
    """Add each arm's mean, variance and persistence over `horizon` steps to `posterior`.

    Return the expected noise exponent, and the relative variance that drift adds in one step.
    """
    total_weight = exponent = drift_rate = 0.0
    for index in range(FILTER_COUNT):
        total_weight += exp(device[at.FILTER_LOG_WEIGHTS + index])
    for index in range(FILTER_COUNT):
        weight = exp(device[at.FILTER_LOG_WEIGHTS + index]) / total_weight
        exponent += weight * NOISE_EXPONENTS[index]
        drift_rate += weight * DRIFT_VARIANCES[index] / DRIFT_STEPS[index]
        drift_steps = min(horizon, DRIFT_STEPS[index])
        for arm in range(posterior.shape[1]):
            covariance = filters[index, arm, COVARIANCE]
            level = weight * noise * (filters[index, arm, LEVEL_VARIANCE] + covariance)
            drift = weight * noise * (filters[index, arm, DRIFT_VARIANCE] + covariance)
            posterior[at.LOSS_MEAN, arm] += weight * _get_mean(filters, index, arm)
            posterior[at.LOSS_VARIANCE, arm] += level + drift
            posterior[at.PERSISTENCE, arm] += horizon * level + drift_steps * drift
    return exponent, drift_rate


@kernel
def advance_filters(filters: Floats, device: Floats, steps: float, lifetime: float) -> None:
    """Apply the time update for `steps` steps, on a device whose age is `lifetime` steps."""
    for index in range(FILTER_COUNT):
        decay = exp(-steps / DRIFT_STEPS[index])
        for arm in range(filters.shape[1]):
            filters[index, arm, LEVEL_VARIANCE] += LEVEL_PROCESS_VARIANCE * steps / lifetime
            filters[index, arm, DRIFT] *= decay
            filters[index, arm, COVARIANCE] *= decay
            filters[index, arm, DRIFT_VARIANCE] *= decay * decay
            filters[index, arm, DRIFT_VARIANCE] += DRIFT_VARIANCES[index] * (1 - decay * decay)
        # Every filter keeps some weight, because drift can start late.
        field = at.FILTER_LOG_WEIGHTS + index
        device[field] = max(device[field], log(10 / lifetime))


@kernel
def update_filters(
    filters: Floats,
    device: Floats,
    arms: Floats,
    scored_arms: Ints,
    means: Floats,
    label_count: float,
    noise: float,
) -> None:
    """Apply the measurement update for the `means` of `scored_arms` over the same labels."""
    slot_count = len(scored_arms)
    errors, precisions = np.empty(slot_count), np.empty(slot_count)
    for arm in scored_arms:
        arms[arm, at.IS_INITIALIZED] = 1.0
    max_log_weight = -inf
    for index in range(FILTER_COUNT):
        block_noise = exp(-NOISE_EXPONENTS[index] * log(label_count))
        precision = common_error = 0.0
        for slot in range(slot_count):
            arm = scored_arms[slot]
            expected = _get_mean(filters, index, arm) + _get_mean(filters, index, SHARED)
            errors[slot] = means[slot] - expected
            precisions[slot] = 1 / (_get_variance(filters, index, arm) + block_noise)
            precision += precisions[slot]
            common_error += precisions[slot] * errors[slot]
        common_error /= precision

        # The errors' covariance is a diagonal plus a constant, which Sherman-Morrison inverts.
        shared_variance = _get_variance(filters, index, SHARED) + SHARED_NOISE * block_noise
        common_variance = shared_variance + 1 / precision
        explained = shared_variance / common_variance
        _correct(filters, index, SHARED, common_error / common_variance, 1 / common_variance)
        misfit, log_determinant = 0.0, log(precision)
        for slot in range(slot_count):
            arm = scored_arms[slot]
            innovation = precisions[slot] * (errors[slot] - explained * common_error)
            gain = precisions[slot] * (1 - explained * precisions[slot] / precision)
            _correct(filters, index, arm, innovation, gain)
            if arms[arm, at.IS_AUDITED]:
                excess = innovation * innovation / (gain * noise)
                excess -= CHANGE_THRESHOLD * CHANGE_THRESHOLD
                filters[index, arm, LEVEL_VARIANCE] += min(max(0.0, excess / gain), PRIOR_VARIANCE)
            residual = errors[slot] - common_error
            misfit += precisions[slot] * residual * residual
            log_determinant -= log(precisions[slot])

        # The likelihood is that of the differences between arms, if there are any. The arms' errors
        # are correlated, so n differences count as √n.
        difference_count = max(1, slot_count - 1)
        if slot_count == 1:
            misfit = common_error * common_error / common_variance
            log_determinant = log(common_variance)
        tail = log(1 + misfit / (difference_count * noise * DEGREES_OF_FREEDOM))
        deviance = log_determinant / difference_count + (DEGREES_OF_FREEDOM + 1) * tail
        field = at.FILTER_LOG_WEIGHTS + index
        device[field] -= LIKELIHOOD_TEMPERING * sqrt(difference_count) * deviance / 2
        max_log_weight = max(max_log_weight, device[field])

        # Otherwise an unscored arm would be expected to equal the first arm that was hosted.
        level_sum = initialized_count = 0.0
        for arm in range(len(arms)):
            level_sum += arms[arm, at.IS_INITIALIZED] * filters[index, arm, LEVEL]
            initialized_count += arms[arm, at.IS_INITIALIZED]
        for arm in range(len(arms)):
            if not arms[arm, at.IS_INITIALIZED]:
                filters[index, arm, LEVEL] = level_sum / initialized_count
    for index in range(FILTER_COUNT):
        device[at.FILTER_LOG_WEIGHTS + index] -= max_log_weight
    for arm in scored_arms:
        arms[arm, at.IS_AUDITED] = 0.0


@kernel
def _get_mean(filters: Floats, index: int, arm: int) -> float:
    return float(filters[index, arm, LEVEL] + filters[index, arm, DRIFT])


@kernel
def _get_variance(filters: Floats, index: int, arm: int) -> float:
    variance = filters[index, arm, LEVEL_VARIANCE] + filters[index, arm, DRIFT_VARIANCE]
    return float(variance + 2 * filters[index, arm, COVARIANCE])


@kernel
def _correct(filters: Floats, index: int, arm: int, innovation: float, gain: float) -> None:
    """Update one component from an observation of its level plus its drift."""
    level = filters[index, arm, LEVEL_VARIANCE] + filters[index, arm, COVARIANCE]
    drift = filters[index, arm, DRIFT_VARIANCE] + filters[index, arm, COVARIANCE]
    filters[index, arm, LEVEL] += level * innovation
    filters[index, arm, DRIFT] += drift * innovation
    filters[index, arm, LEVEL_VARIANCE] -= level * level * gain
    filters[index, arm, COVARIANCE] -= level * drift * gain
    filters[index, arm, DRIFT_VARIANCE] -= drift * drift * gain
