"""Reading the metric buckets of a period, as one sum or as a time series."""

import time
from collections import defaultdict
from functools import partial
from itertools import zip_longest
from math import ceil
from typing import NamedTuple

from armful.adapters.operations.periods import DAY_SECONDS, END_OF_TIME, Period
from armful.adapters.operations.query_cache import QueryCache
from armful.adapters.operations.records import SeriesPoint, TimeSeries
from armful.engine.core.buckets import (
    BUCKET_SECONDS,
    Buckets,
    Metrics,
    get_bucket_start,
    get_bucket_width,
    merge_buckets,
)
from armful.engine.metrics import compute_totals
from armful.engine.metrics.buckets import TOTALS, TRAFFIC, encode_key
from armful.engine.ports import Store

MAX_POINT_COUNT = 1000

# Each divides the next, and the store's bucket widths are among them.
_RESOLUTIONS = (BUCKET_SECONDS, 15, 60, 300, 900, 3600, 10800, 21600, DAY_SECONDS)
_TOTALS_KEY_PREFIXES = tuple(encode_key(kind).removesuffix("]") for kind in (TOTALS, TRAFFIC))


class _PeriodMetrics(NamedTuple):
    """One read of a period, so that its report and its time series agree."""

    total: Metrics
    buckets: Buckets
    """With only the keys that `compute_totals` reads, a small part of each bucket."""
    read_at: float


class MetricsReader:
    """Reads from `store`, and caches the results that were slow to compute."""

    def __init__(self, store: Store) -> None:
        self._store, self._cache = store, QueryCache()

    async def sum_metrics(self, app: str, period: Period) -> Metrics:
        """Return the sum of the buckets of `app` that start within `period`."""
        return (await self._get_period_metrics(app, period)).total

    async def get_time_series(self, app: str, period: Period, max_points: int) -> TimeSeries:
        """Return the totals of `app` over `period`, in at most `max_points` + 1 equal buckets."""
        _, stored, now = await self._get_period_metrics(app, period)
        end = now if period.until is None else min(period.until, now)
        start = min(stored, default=end) if period.since is None else period.since
        # A finer resolution than the store's would show a merged bucket as a spike.
        min_width = max((end - start) / max_points, get_bucket_width(now - start))
        whole_days = ceil(min_width / DAY_SECONDS) * DAY_SECONDS
        width = next((each for each in _RESOLUTIONS if each >= min_width), whole_days)
        buckets = merge_buckets(stored.items(), width)
        starts = range(get_bucket_start(start, width), int(end) + 1, width)
        points = [SeriesPoint(each, compute_totals(buckets.get(each, {}))) for each in starts]
        return TimeSeries(app, width, points)

    async def _get_period_metrics(self, app: str, period: Period) -> _PeriodMetrics:
        read = partial(self._read_period_metrics, app, period)
        return await self._cache.get((app, _get_cache_key(period)), read)

    async def _read_period_metrics(self, app: str, period: Period) -> _PeriodMetrics:
        end = END_OF_TIME if period.until is None else period.until
        stored = await self._store.list_metrics(app, period.since or 0, end, BUCKET_SECONDS)
        rows_by_key: defaultdict[str, list[list[float]]] = defaultdict(list)
        for metrics in stored.values():
            for key, values in metrics.items():
                rows_by_key[key].append(values)
        # Summing each key's columns at once is several times faster than `sum_buckets`.
        total = {
            key: list(map(sum, zip_longest(*rows, fillvalue=0.0)))
            for key, rows in rows_by_key.items()
        }
        keys = [key for key in total if key.startswith(_TOTALS_KEY_PREFIXES)]
        buckets = {
            start: {key: metrics[key] for key in keys if key in metrics}
            for start, metrics in stored.items()
        }
        return _PeriodMetrics(total, buckets, time.time())


def _get_cache_key(period: Period) -> tuple[int | None, ...]:
    """Round up to bucket boundaries, so that "the last 7 days" keeps its key between requests."""

    def round_up(timestamp: float) -> int:
        width = get_bucket_width(time.time() - timestamp)
        return ceil(timestamp / width) * width

    return tuple(None if bound is None else round_up(bound) for bound in period)
