"""Quantiles of Student's t distribution, without SciPy."""

from statistics import NormalDist

# The 97.5% quantile for 1 to 4 degrees of freedom. Above 4 the series is accurate to 0.02%.
_TABULATED_QUANTILES = (12.7062, 4.3027, 3.1824, 2.7764)


def get_t_quantile(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile for `degrees_of_freedom` >= 1, by the Cornish-Fisher series."""
    if degrees_of_freedom <= len(_TABULATED_QUANTILES):
        return _TABULATED_QUANTILES[degrees_of_freedom - 1]
    z = NormalDist().inv_cdf(0.975)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return float(sum(term / degrees_of_freedom**power for power, term in enumerate(terms)))
