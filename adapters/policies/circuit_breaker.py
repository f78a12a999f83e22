"""A circuit breaker, which rejects calls for a while after consecutive failures."""

import time
from collections.abc import Callable

FAILURE_THRESHOLD = 3
MIN_OPEN_SECONDS = 30.0
MAX_OPEN_SECONDS = 600.0


class CircuitBreaker:
    """Opens after `FAILURE_THRESHOLD` consecutive failures. Each further one doubles the delay."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._open_until = 0.0
        self._open_seconds = MIN_OPEN_SECONDS
        self.failure_count = 0
        self.last_error = ""

    @property
    def is_tripped(self) -> bool:
        """True from the failure that opens the breaker until the next success."""
        return self.failure_count >= FAILURE_THRESHOLD

    @property
    def is_open(self) -> bool:
        """True while calls must be rejected."""
        return self.is_tripped and self._clock() < self._open_until

    def record_success(self) -> None:
        """Close the breaker."""
        self.failure_count, self.last_error, self._open_seconds = 0, "", MIN_OPEN_SECONDS

    def record_failure(self, error: str) -> None:
        """Count a failure with the message `error`, and open the breaker at the threshold."""
        self.failure_count += 1
        self.last_error = error
        if self.is_tripped:
            self._open_until = self._clock() + self._open_seconds
            self._open_seconds = min(2 * self._open_seconds, MAX_OPEN_SECONDS)
