"""When to retry a failed load, and when to tell the engine about it."""

from collections.abc import Collection
from time import monotonic
from typing import NamedTuple

from armful.adapters.common.broker import compute_backoff
from armful.engine.protocol.messages import Model

_TRANSIENT_GRACE_SECONDS = 5.0
_MAX_DELAY_SECONDS = 60.0


class _Failure(NamedTuple):
    attempt_count: int
    first_failed_at: float
    retry_at: float


class RetrySchedule:
    def __init__(self) -> None:
        self._failures: dict[Model, _Failure] = {}

    def record_failure(self, model: Model, is_transient: bool) -> bool:
        """Schedule a retry. Return whether the engine should now decide without `model`."""
        now = monotonic()
        attempt_count, first_failed_at, _ = self._failures.get(model, (0, now, now))
        delay = compute_backoff(attempt_count, 0.5 if is_transient else 2.0, _MAX_DELAY_SECONDS)
        grace_left = first_failed_at + _TRANSIENT_GRACE_SECONDS - now if is_transient else 0.0
        if grace_left > 0:
            delay = min(delay, grace_left)
        self._failures[model] = _Failure(attempt_count + 1, first_failed_at, now + delay)
        return grace_left <= 0

    def has_failed(self, model: Model) -> bool:
        return model in self._failures

    def is_due(self, model: Model) -> bool:
        return model not in self._failures or self._failures[model].retry_at <= monotonic()

    def get_times(self) -> list[float]:
        """Return the monotonic time of each scheduled retry."""
        return [failure.retry_at for failure in self._failures.values()]

    def clear_model(self, model: Model) -> None:
        self._failures.pop(model, None)

    def retain_models(self, models: Collection[Model]) -> None:
        self._failures = {model: each for model, each in self._failures.items() if model in models}


def is_transient(error: Exception) -> bool:
    """Whether `error` is an I/O error that is likely to pass, such as a refused connection."""
    is_permanent = isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError)
    return isinstance(error, OSError) and not is_permanent
