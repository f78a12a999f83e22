"""Faster retries just after a device loses its connection to a NATS cluster.

While the cluster elects leaders, for up to 9 s, it holds each CONNECT, SUBSCRIBE and QoS 1 PUBLISH
for 4 to 5 s and then closes the connection. NATS cannot be identified from MQTT, so this applies to
clean sessions on any broker that refuses MQTT 5.
"""

import time

_DURATION_SECONDS = 12.0
_MIN_TIMEOUT_SECONDS = 0.5


class FailoverWindow:
    """The period after a lost connection in which attempts time out and repeat quickly."""

    def __init__(self) -> None:
        self._end_time = float("-inf")
        self._handshake_seconds = 0.0

    @property
    def is_active(self) -> bool:
        """Whether the period is running."""
        return time.monotonic() < self._end_time

    def start(self, handshake_seconds: float) -> None:
        """Start the period, unless one ended recently: a recurring failure must back off."""
        self._handshake_seconds = handshake_seconds
        if (now := time.monotonic()) > self._end_time + _DURATION_SECONDS:
            self._end_time = now + _DURATION_SECONDS

    def limit_backoff(self, seconds: float) -> float:
        """Return the delay before the next attempt, given the normal delay."""
        return min(seconds, _MIN_TIMEOUT_SECONDS) if self.is_active else seconds

    def limit_handshake_timeout(self, seconds: float) -> float:
        """Return the timeout of the next handshake, given the normal timeout."""
        short_timeout = max(_MIN_TIMEOUT_SECONDS, 2 * self._handshake_seconds)
        return min(seconds, short_timeout) if self.is_active else seconds
