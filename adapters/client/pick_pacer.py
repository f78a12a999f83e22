"""Pacing of a CPU-bound caller's picks while its next decision is overdue.

Such a caller lets the background thread take the GIL only every 5 ms, once for each of its system
calls. It would serve thousands of steps on the old decision, which increases the loss.
"""

from collections.abc import Callable
from time import monotonic, sleep

_INTERVAL_SECONDS = 0.004
# The limit doubles in each interval, to bound the slowdown under a long round-trip time.
_MIN_PICKS_PER_INTERVAL = 16
_MAX_PICKS_PER_INTERVAL = 512


class PickPacer:
    """A rate limiter that sleeps only if `is_enabled()`. Without a lock, counts are approximate."""

    def __init__(self, is_enabled: Callable[[], bool]) -> None:
        self._is_enabled = is_enabled
        self._decision_id = -1
        self._max_pick_count = self._remaining_pick_count = 0
        self._interval_end = 0.0

    def pace_pick(self, now: float, decision_id: int) -> None:
        """Count a pick at monotonic time `now`. The last of an interval sleeps until its end."""
        self._remaining_pick_count -= 1
        if decision_id != self._decision_id:
            self._decision_id = decision_id
            self._start_interval(0.0, _MIN_PICKS_PER_INTERVAL)
        elif self._remaining_pick_count <= 0 or now >= self._interval_end:
            pick_count = min(2 * self._max_pick_count, _MAX_PICKS_PER_INTERVAL)
            self._start_interval(max(self._interval_end - now, 0.0), pick_count)

    def _start_interval(self, delay: float, max_pick_count: int) -> None:
        if self._is_enabled():
            sleep(delay)
        self._max_pick_count = self._remaining_pick_count = max_pick_count
        self._interval_end = monotonic() + _INTERVAL_SECONDS
