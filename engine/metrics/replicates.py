"""Estimates whose variance comes from the differences between replicates."""

from collections.abc import Iterable
from math import sqrt

import numpy as np
from msgspec import Struct

from armful.engine.core.arrays import Floats
from armful.engine.metrics.student import get_t_quantile

MIN_LABEL_COUNT = 30
MIN_REPLICATE_COUNT = 4


class Estimate(Struct, frozen=True):
    value: float
    variance: float = 0.0
    degrees_of_freedom: float = 1.0

    @property
    def half_width(self) -> float:
        """Half the width of the 95% interval."""
        return get_t_quantile(max(1, int(self.degrees_of_freedom + 1e-9))) * sqrt(self.variance)


def has_enough_labels(label_counts: Floats) -> bool:
    """Return whether `label_counts`, one per replicate, support an interval."""
    replicate_count = np.count_nonzero(label_counts)
    return bool(label_counts.sum() >= MIN_LABEL_COUNT and replicate_count >= MIN_REPLICATE_COUNT)


def compute_ratio_residuals(sums: Floats, counts: Floats) -> tuple[float, Floats]:
    """Return sum(`sums`) / sum(`counts`), and each replicate's contribution to its error.

    A residual is divided by sqrt(1 - leverage), the CR2 correction, since a replicate pulls the
    ratio toward itself.
    """
    total_count = counts.sum()
    ratio = float(sums.sum() / total_count)
    unexplained_share = np.maximum(1 - counts / total_count, 1e-9)
    return ratio, (sums - ratio * counts) / total_count / np.sqrt(unexplained_share)


def compute_degrees_of_freedom(counts: Floats) -> float:
    """Return the effective number of replicates with these `counts`, less one."""
    return max(1.0, float(counts.sum() ** 2 / (counts @ counts)) - 1)


def sum_estimates(estimates: Iterable[Estimate]) -> Estimate:
    """Return the sum of independent `estimates`, with Satterthwaite's degrees of freedom."""
    terms = list(estimates)
    variance = sum(term.variance for term in terms)
    dispersion = sum(term.variance**2 / term.degrees_of_freedom for term in terms)
    degrees_of_freedom = variance**2 / dispersion if dispersion else 1.0
    return Estimate(sum(term.value for term in terms), variance, degrees_of_freedom)
