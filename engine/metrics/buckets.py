"""The stored format of a time bucket: `{key: [float]}`, where every value is a sum.

Buckets of different devices, engines and times therefore merge by addition. A key is a JSON
array, so that arm, context and group names need no escaping rules of their own. To extend the
format, add a key or append a field.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from armful.engine.core.buckets import Metrics, add_metrics

# Correlated steps are assigned to the same replicate, and the variance of an estimate comes from
# the differences between replicates. Unlike a sum of squares, this stays valid across buckets.
SAVINGS_REPLICATE_COUNT = 32
COMPARISON_REPLICATE_COUNT = 8

ReadOnlyBucket = Mapping[str, Sequence[float]]

TOTALS = "totals"
"""Key `[TOTALS]`, with the fields of `TotalField`."""
TRAFFIC = "traffic"
"""Key `[TRAFFIC, arm]`, with the fields of `TrafficField`."""
DIFFERENCE = "difference"
"""Key `[DIFFERENCE, series, replicate]`, with the fields of `DifferenceField`."""
HOLDOUT = "holdout"
"""Key `[HOLDOUT, series, replicate]`, with the fields of `HoldoutField`."""
COMPARISON = "comparison"
"""Key `[COMPARISON, default arm, arm, "context" or "group", name]`. Its fields are a label count
per replicate, a sum of (arm loss - default arm loss) per replicate, and the default arm's loss."""

COMPARISON_WIDTH = 2 * COMPARISON_REPLICATE_COUNT + 1

# A series is a set of steps that share a reference loss.
DEFAULT_SERIES = "default"
"""The reference is the default arm."""
PAIRED_SERIES = "paired"
"""The reference is another arm, which is hosted with and without the holdout."""
UNPAIRED_SERIES = "unpaired"
"""The reference is zero, since only one arm is scored on a step."""
UNMEASURED_SERIES = "unmeasured"
"""There is no reference. Only picks are counted."""


# These are plain integers, because an IntEnum index is slower and they are used for every event.
class TotalField:
    FIELD_COUNT = 13

    PICKS = 0
    PREDICTIONS = 1
    LABELS = 2
    LOSS = 3
    SWITCHES = 4
    SWITCHING_COST = 5
    FEEDBACK_REQUESTS = 6
    REQUESTING_COST = 7
    SPENT = 8
    SPENDING_COST = 9
    LABEL_DELAY_SECONDS = 10
    TIMED_LABELS = 11
    OVERHEAD_COST = 12
    """Downloads and feedback while a default arm was set, less the default arm's own download."""


class TrafficField:
    FIELD_COUNT = 3

    SERVED = 0
    LABELS = 1
    LOSS = 2


class DifferenceField:
    FIELD_COUNT = 5

    PICKS = 0
    LABELS = 1
    DIFFERING = 2
    """Labels of steps that the reference did not serve."""
    COMPARED = 3
    """Those of them on which the reference was scored."""
    DIFFERENCE = 4
    """The sum of (reference loss - served loss) over those."""


class HoldoutField:
    FIELD_COUNT = 3

    LABELS = 0
    WEIGHT = 1
    WEIGHTED_DIFFERENCE = 2
    """The weighted sum of (default arm loss - reference loss)."""


@lru_cache(maxsize=1 << 14)
def encode_key(*parts: str | int) -> str:
    """Return the bucket key that consists of `parts`."""
    return msgspec.json.encode(parts).decode()


def select_values(
    bucket: ReadOnlyBucket, *prefix: str
) -> Iterator[tuple[list[Any], Sequence[float]]]:
    """Yield the remaining key parts and the values of each key that starts with `prefix`."""
    encoded_prefix = encode_key(*prefix)[:-1] + ","
    for key, values in bucket.items():
        if key.startswith(encoded_prefix):
            yield msgspec.json.decode(key)[len(prefix) :], values


def sum_buckets(buckets: Iterable[ReadOnlyBucket]) -> Metrics:
    """Return the sum of `buckets`, such as all those of one period."""
    total: Metrics = {}
    for bucket in buckets:
        add_metrics(total, bucket)
    return total
