"""Time buckets of additive metrics, and how they are coarsened with age."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

Metrics = dict[str, list[float]]
"""Values by key. Two buckets combine by element-wise addition."""

Buckets = dict[int, Metrics]
"""Metrics by the start of their bucket, in seconds since the Unix epoch."""

BUCKET_SECONDS = 5
"""The width of a new bucket."""

BUCKET_TIERS = ((600, 60), (7200, 900), (86400, 3600), (3 * 86400, 21600), (31 * 86400, 86400))
"""Pairs of (age, width) in seconds: a store merges buckets of at least that age to that width."""


def get_bucket_start(timestamp: float, width: int = BUCKET_SECONDS) -> int:
    """Return the start of the bucket of `width` seconds that contains `timestamp`."""
    return int(timestamp // width) * width


def get_bucket_width(age: float) -> int:
    """Return the width in seconds at which a store keeps buckets that are `age` seconds old."""
    return max((width for min_age, width in BUCKET_TIERS if age >= min_age), default=BUCKET_SECONDS)


def add_metrics(target: Metrics, source: Mapping[str, Sequence[float]]) -> None:
    """Add `source` to `target` in place. A shorter list counts as padded with zeros."""
    for key, values in source.items():
        if (existing := target.get(key)) is None:
            target[key] = list(values)
        else:
            target[key] = [a + b for a, b in zip_longest(existing, values, fillvalue=0.0)]


def merge_buckets(buckets: Iterable[tuple[int, Metrics]], width: int) -> Buckets:
    """Sum (start, metrics) pairs into buckets of `width` seconds, in ascending order of start."""
    merged: Buckets = {}
    for start, metrics in buckets:
        add_metrics(merged.setdefault(get_bucket_start(start, width), {}), metrics)
    return dict(sorted(merged.items()))
