"""The update of a device's state from the labels of one lease.

Besides the Kalman filters, the state has long-run estimates of each arm's loss, overall and by
context. They have no prior, so that the fleet can pool them.
"""

from math import exp, isnan, log

import numpy as np

from armful.engine.core.arrays import Floats, Ints
from armful.plugins.auto import layout as at
from armful.plugins.auto.compilation import entry_point, kernel
from armful.plugins.auto.kalman_filter import advance_filters, update_filters
from armful.plugins.auto.layout import MEAN, PRECISION, SHARED, SHARED_VARIANCE
from armful.plugins.auto.loss_moments import get_loss_scale, get_mean_loss, get_noise_variance

# Counts decay over the device's age plus this many steps, so the memory grows with the age.
INITIAL_LIFETIME_STEPS = 1000.0
# Devices' raw losses are comparable only over the same period, so that memory is shorter.
RECENT_STEPS = 60.0
RECENT_STEPS_PER_STEP = 0.1
# The variance that the shared loss gains in one step, relative to the squared loss scale.
SHARED_PROCESS_VARIANCE = 1e-4
# Labels are autocorrelated, so n of them in one lease count as n^exponent.
EFFECTIVE_COUNT_EXPONENT = 0.85
# The noise variance is inflated too, because an arm's errors are correlated across leases.
ESTIMATE_NOISE_FACTOR = 1.5
# A context's mean loss is shrunk toward the overall mean by this many labels.
CONTEXT_PRIOR_COUNT = 5.0
# The weight of a label in the long-run estimates falls with this power of the device's age.
ESTIMATE_DECAY_RATE = 2.0
ESTIMATE_LIFETIME_STEPS = 400.0


@entry_point(
    "f8[::1], f8[:, ::1], f8[:, :, ::1], f8[:, :, ::1], f8[:, ::1], i8, "
    "i8[::1], f8[:, ::1], i8[::1], b1"
)
def learn_labels(
    device: Floats,
    arms: Floats,
    filters: Floats,
    estimates: Floats,
    contexts: Floats,
    end_step: int,
    scored_arms: Ints,
    losses: Floats,
    row_contexts: Ints,
    is_feedback: bool,
) -> None:
    """Learn from `losses`, which has a column for each of `scored_arms`, with NaN if unscored.

    `end_step` follows the latest labelled step, and `row_contexts` indexes `contexts`. With
    `is_feedback`, the rows are full feedback, whose first column is the first hosted arm.
    """
    _advance_time(device, arms, filters, estimates, contexts, end_step)
    row_count, slot_count = losses.shape
    # By row of `estimates` and slot. Index 0 is for complete labels, and 1 for partial ones.
    sums = np.zeros((2, len(estimates), slot_count))
    counts = np.zeros((2, len(estimates), slot_count))
    first_sum = first_count = 0.0
    for row in range(row_count):
        scored_count, first_loss, squares = 0, 0.0, 0.0
        for slot in range(slot_count):
            loss = losses[row, slot]
            if not isnan(loss):
                if scored_count == 0:
                    first_loss = loss
                scored_count += 1
                squares += (loss - first_loss) * (loss - first_loss)
                device[at.MAX_LOSS] = max(device[at.MAX_LOSS], loss)
        if scored_count == 0:
            continue
        context, kind = row_contexts[row], int(scored_count < slot_count)
        for slot in range(slot_count):
            if not isnan(losses[row, slot]):
                sums[kind, 0, slot] += losses[row, slot]
                counts[kind, 0, slot] += 1
                sums[kind, 1 + context, slot] += losses[row, slot]
                counts[kind, 1 + context, slot] += 1
                arms[scored_arms[slot], at.RECENT_COUNT] += 1 / scored_count
                device[at.RECENT_LOSS_SUM] += losses[row, slot] / scored_count
        contexts[context, at.CONTEXT_COUNT] += 1
        contexts[context, at.CONTEXT_LOSS_SUM] += first_loss
        if scored_count > 1:
            device[at.PAIRED_COUNT] += 1
            device[at.PAIRED_SQUARES] += squares / (scored_count - 1)
        if not is_feedback:
            first_sum += first_loss
            first_count += 1
            device[at.LOSS_SQUARES] += first_loss * first_loss
            if slot_count > 1:
                device[at.SHADOW_LABEL_COUNT] += scored_count > 1
                device[at.SERVED_ONLY_LABEL_COUNT] += scored_count == 1
    if first_count:
        device[at.LOSS_SUM] += first_sum
        device[at.LOSS_COUNT] += first_count
        device[at.LATEST_MEAN] = first_sum / first_count
        device[at.DENSITY_LABEL_COUNT] += first_count
    device[at.TOTAL_LABEL_COUNT] += row_count
    if device[at.MAX_LOSS] > 0:
        device[at.LOSS_UNIT] = max(device[at.MAX_LOSS], 1e-30)

    noise, means = get_noise_variance(device), np.empty(slot_count)
    # Full feedback rows are far apart, so each is an update of its own.
    for row in range(row_count if is_feedback else int(counts[0, 0, 0] > 0)):
        for slot in range(slot_count):
            means[slot] = losses[row, slot] if is_feedback else sums[0, 0, slot] / counts[0, 0, 0]
        label_count = 1.0 if is_feedback else counts[0, 0, 0]
        update_filters(filters, device, arms, scored_arms, means, label_count, noise)
    for slot in range(slot_count):
        arms[scored_arms[slot], at.LABEL_COUNT] += counts[0, 0, slot] + counts[1, 0, slot]
        if counts[1, 0, slot]:
            means[0] = sums[1, 0, slot] / counts[1, 0, slot]
            single_arm = scored_arms[slot : slot + 1]
            update_filters(filters, device, arms, single_arm, means, counts[1, 0, slot], noise)
    _update_estimates(device, estimates, contexts, scored_arms, sums, counts, noise)


@kernel
def _advance_time(
    device: Floats, arms: Floats, filters: Floats, estimates: Floats, contexts: Floats, step: int
) -> None:
    """Apply the time update up to `step`. A label that is out of order counts as the latest."""
    steps = step - device[at.LABELLED_UNTIL]
    if steps <= 0:
        return
    device[at.LABELLED_UNTIL] = step
    lifetime = step + INITIAL_LIFETIME_STEPS
    advance_filters(filters, device, steps, lifetime)
    decay = exp(-steps / lifetime)
    for field in (
        at.PRIOR_COUNT,
        at.LOSS_COUNT,
        at.LOSS_SUM,
        at.LOSS_SQUARES,
        at.PAIRED_COUNT,
        at.PAIRED_SQUARES,
    ):
        device[field] *= decay
    # The label pattern can change abruptly, as after a gap, so its memory is a number of labels.
    pattern_decay = min(decay, 200 / max(1.0, device[at.DENSITY_LABEL_COUNT]))
    pattern_decay = min(pattern_decay, 20_000 / device[at.DENSITY_STEP_COUNT])
    for field in (at.DENSITY_LABEL_COUNT, at.SHADOW_LABEL_COUNT, at.SERVED_ONLY_LABEL_COUNT):
        device[field] *= pattern_decay
    device[at.DENSITY_STEP_COUNT] = pattern_decay * device[at.DENSITY_STEP_COUNT] + steps

    recent_decay = exp(-steps / (RECENT_STEPS + RECENT_STEPS_PER_STEP * step))
    device[at.RECENT_LOSS_SUM] *= recent_decay
    for arm in range(len(arms)):
        arms[arm, at.RECENT_COUNT] *= recent_decay
    estimate_decay = exp(-ESTIMATE_DECAY_RATE * steps / (step + ESTIMATE_LIFETIME_STEPS))
    for row in range(len(estimates)):
        estimates[row, SHARED, SHARED_VARIANCE] += SHARED_PROCESS_VARIANCE * steps
        for arm in range(len(arms)):
            estimates[row, arm, PRECISION] *= estimate_decay
    for context in range(len(contexts)):
        contexts[context, at.CONTEXT_COUNT] *= decay
        contexts[context, at.CONTEXT_LOSS_SUM] *= decay


@kernel
def _update_estimates(
    device: Floats,
    estimates: Floats,
    contexts: Floats,
    scored_arms: Ints,
    sums: Floats,
    counts: Floats,
    noise: float,
) -> None:
    scale, mean = get_loss_scale(device), get_mean_loss(device)
    arm_noise = ESTIMATE_NOISE_FACTOR * noise / (scale * scale)
    shared_noise = max(0.05, 1 - mean * mean / (scale * scale) - arm_noise)
    total_loss, total_count = 0.0, 1e-9
    for context in range(len(contexts)):
        total_loss += contexts[context, at.CONTEXT_LOSS_SUM]
        total_count += contexts[context, at.CONTEXT_COUNT]
    means, variances = np.zeros(len(scored_arms)), np.zeros(len(scored_arms))
    for kind in range(2):
        # An arm must not look worse for having been scored in a harder context.
        for context in range(len(contexts)):
            count = contexts[context, at.CONTEXT_COUNT]
            excess = contexts[context, at.CONTEXT_LOSS_SUM] - count * total_loss / total_count
            excess /= count + CONTEXT_PRIOR_COUNT
            for slot in range(len(scored_arms)):
                sums[kind, 0, slot] -= counts[kind, 1 + context, slot] * excess
        for row in range(len(estimates)):
            effective_count = 0.0
            for slot in range(len(scored_arms)):
                variances[slot] = 0.0
                if counts[kind, row, slot]:
                    means[slot] = sums[kind, row, slot] / counts[kind, row, slot]
                    effective_count = exp(EFFECTIVE_COUNT_EXPONENT * log(counts[kind, row, slot]))
                    # The shared noise cancels only between arms that were scored on the same steps.
                    variances[slot] = (arm_noise + kind * shared_noise) / effective_count
            if effective_count:
                block_noise = (1 - kind) * shared_noise / effective_count
                _update_row(estimates[row], scored_arms, means, variances, block_noise)


@kernel
def _update_row(
    estimates: Floats, scored_arms: Ints, means: Floats, variances: Floats, block_noise: float
) -> None:
    """Update one row of estimates from `means`. A slot whose variance is 0 has no measurement.

    Each arm is corrected by its error less the common error, which the other arms estimate.
    """
    level, level_variance = estimates[SHARED, MEAN], estimates[SHARED, SHARED_VARIANCE]
    common_variance = level_variance + block_noise + 1e-9
    total_weight = error_sum = 0.0
    for slot in range(len(scored_arms)):
        if variances[slot]:
            precision = estimates[scored_arms[slot], PRECISION]
            weight = precision / (1 + precision * variances[slot])
            total_weight += weight
            error_sum += weight * (means[slot] - estimates[scored_arms[slot], MEAN] - level)
    for slot in range(len(scored_arms)):
        if variances[slot]:
            arm = scored_arms[slot]
            precision, error = estimates[arm, PRECISION], means[slot] - estimates[arm, MEAN] - level
            weight = precision / (1 + precision * variances[slot])
            common_precision = max(0.0, total_weight - weight) + 1 / common_variance
            common_error = (error_sum - weight * error) / common_precision
            # The first arms to be scored define the origin, so only their differences matter.
            is_origin = total_weight == 0 and len(scored_arms) > 1
            added = 1 / (variances[slot] + (level_variance if is_origin else 1 / common_precision))
            estimates[arm, MEAN] += added / (precision + added) * (error - common_error)
            estimates[arm, PRECISION] += added
    gain = level_variance / (1 + total_weight * common_variance)
    estimates[SHARED, MEAN] += gain * error_sum
    estimates[SHARED, SHARED_VARIANCE] -= gain * total_weight * level_variance
