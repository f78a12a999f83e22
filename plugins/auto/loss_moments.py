"""The magnitude and noise of a device's losses, which make every other quantity unit-free."""

from math import sqrt

from armful.engine.core.arrays import Floats
from armful.plugins.auto import layout as at
from armful.plugins.auto.compilation import kernel

# The prior counts as this many labels, so that a few equal losses do not imply certainty. Its
# moments are relative to the largest loss observed.
PRIOR_LABEL_COUNT = 8.0
PRIOR_MEAN = 0.3
PRIOR_MEAN_SQUARE = 0.19


@kernel
def get_mean_loss(device: Floats) -> float:
    """Return the mean loss of the first hosted arm."""
    total = device[at.LOSS_SUM] + device[at.PRIOR_COUNT] * PRIOR_MEAN * device[at.LOSS_UNIT]
    return float(total / (device[at.LOSS_COUNT] + device[at.PRIOR_COUNT]))


@kernel
def get_loss_scale(device: Floats) -> float:
    """Return the root mean square of the first hosted arm's loss."""
    prior = PRIOR_MEAN_SQUARE * device[at.LOSS_UNIT] * device[at.LOSS_UNIT]
    total = device[at.LOSS_SQUARES] + device[at.PRIOR_COUNT] * prior
    return sqrt(total / (device[at.LOSS_COUNT] + device[at.PRIOR_COUNT]))


@kernel
def get_noise_variance(device: Floats) -> float:
    """Return the variance of one arm's loss on one step, without the part that all arms share."""
    scale, mean = get_loss_scale(device), get_mean_loss(device)
    # A quarter of the squared mean is included, because another arm can beat a constant loss.
    unpaired = scale * scale - 0.75 * mean * mean
    paired = device[at.PAIRED_SQUARES] + PRIOR_LABEL_COUNT * unpaired
    # Two hosted arms may be nearly identical, so their differences get only half of the weight.
    return float(unpaired + paired / (device[at.PAIRED_COUNT] + PRIOR_LABEL_COUNT)) / 4


@kernel
def get_label_density(device: Floats) -> float:
    """Return the fraction of steps that get a label."""
    density = device[at.DENSITY_LABEL_COUNT] / device[at.DENSITY_STEP_COUNT]
    return min(1.0, max(1e-3, float(density)))


@kernel
def has_shadow_labels(device: Floats) -> bool:
    """Return whether labels score arms that did not serve. That is assumed until disproved."""
    return bool(20 * device[at.SHADOW_LABEL_COUNT] >= device[at.SERVED_ONLY_LABEL_COUNT])
