"""Message size, send window and timeout, adapted from end-to-end acknowledgements. No I/O.

As in TCP's slow start, the window grows while acknowledgements show no queueing delay, and
restarts small after a loss. Message size has its own limit, because a broker may drop or
disconnect on a large message without announcing any maximum.
"""

from math import inf

MAX_MESSAGE_BYTES = 120 << 10  # managed brokers accept 128 KB
_MIN_MESSAGE_BYTES = 512
_MIN_WINDOW_BYTES = 8 << 10  # 4 s at 16 kbit/s
_MAX_WINDOW_BYTES = 1 << 20
_MAX_QUEUEING_SECONDS = 1.0
_MIN_BYTES_PER_SECOND = 2000.0
_MIN_TIMEOUT_SECONDS = 1.5
_MAX_TIMEOUT_SECONDS = 5.0
_LOSSES_TO_SHRINK = 4
_MIN_PROBE_INTERVAL = 8
_MAX_PROBE_INTERVAL = 8192


class FlowController:
    def __init__(self) -> None:
        self.window_bytes = _MIN_WINDOW_BYTES
        """The limit on unacknowledged bytes."""
        self.max_delivered_bytes = 0
        """The size of the largest acknowledged message."""
        self.consecutive_loss_count = 0
        self._size_limit = MAX_MESSAGE_BYTES
        self._lost_size = self._unexplained_loss_count = 0
        self._probe_interval = self._acks_until_probe = _MIN_PROBE_INTERVAL
        self._min_latency = inf
        self._bytes_per_second = _MIN_BYTES_PER_SECOND

    @property
    def message_bytes(self) -> int:
        """The size up to which the next message is filled."""
        return min(self._size_limit, self.window_bytes // 2)

    def compute_timeout(self, in_flight_bytes: int) -> float:
        """Return the seconds without an acknowledgement after which to probe the engine."""
        transfer_seconds = in_flight_bytes / self._bytes_per_second
        # An overloaded engine looks like a lossy one, so retries must slow down.
        backoff = 2 ** min(self.consecutive_loss_count, 2)
        return min(backoff * _MIN_TIMEOUT_SECONDS + 2 * transfer_seconds, _MAX_TIMEOUT_SECONDS)

    def record_delivery(self, size: int, in_flight_bytes: int, latency: float) -> None:
        """Record an acknowledged message that was sent with `in_flight_bytes` outstanding."""
        self.max_delivered_bytes = max(self.max_delivered_bytes, size)
        self._min_latency = min(self._min_latency, latency)
        self._bytes_per_second = max(
            in_flight_bytes / max(latency, 1e-3), self._bytes_per_second / 2, _MIN_BYTES_PER_SECOND
        )
        was_full = 2 * size > self.message_bytes
        queueing_seconds = latency - self._min_latency
        if queueing_seconds > 2 * _MAX_QUEUEING_SECONDS:
            self.window_bytes = max(self.window_bytes - size // 2, _MIN_WINDOW_BYTES)
        elif queueing_seconds < _MAX_QUEUEING_SECONDS and was_full:
            self.window_bytes = min(self.window_bytes + size, _MAX_WINDOW_BYTES)
        self.consecutive_loss_count = 0
        if size >= self._lost_size:  # so that loss was not caused by size
            self._size_limit, self._probe_interval = MAX_MESSAGE_BYTES, _MIN_PROBE_INTERVAL
            self._unexplained_loss_count = 0
        elif was_full:
            self._acks_until_probe -= 1
            if self._acks_until_probe <= 0:
                self._size_limit = min(2 * self._size_limit, MAX_MESSAGE_BYTES)
                self._acks_until_probe = self._probe_interval

    def record_loss(self, size: int) -> None:
        """Record a lost message. If its size may be the cause, that size is tried less often."""
        self.window_bytes = _MIN_WINDOW_BYTES
        self.consecutive_loss_count += 1
        if size <= _MIN_MESSAGE_BYTES:
            return
        self._lost_size = size
        self._unexplained_loss_count += 1
        # A size that was delivered before is suspect only if the broker's limit has been lowered.
        if size > self.max_delivered_bytes or self._unexplained_loss_count >= _LOSSES_TO_SHRINK:
            self._size_limit = min(self._size_limit, max(size // 2, _MIN_MESSAGE_BYTES))
            self._acks_until_probe = self._probe_interval
            if self.consecutive_loss_count == 1:
                self._probe_interval = min(4 * self._probe_interval, _MAX_PROBE_INTERVAL)
