"""Confidence intervals for a mean over seeds."""

import numpy as np

from armful.engine.core.arrays import Floats
from armful.engine.metrics.student import get_t_quantile


def compute_margin(samples: Floats) -> Floats | None:
    """Return half the width of the 95% interval of the mean along axis 0, or None for one row."""
    count = len(samples)
    if count < 2:
        return None
    deviation = np.std(samples - samples[0], axis=0, ddof=1)  # exactly 0 where all seeds agree
    return np.asarray(get_t_quantile(count - 1) * deviation / np.sqrt(count))


def compute_mean_margin(samples: Floats) -> float | None:
    """Return `compute_margin` of one-dimensional `samples`, as a float."""
    return None if (margin := compute_margin(samples)) is None else float(margin)
