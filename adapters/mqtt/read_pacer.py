"""The pause between socket reads that lets a busy fleet's messages share a commit."""

_TARGET_MESSAGE_COUNT = 16
"""Per read. It is below brokers' usual in-flight limit of 20, so a pause never caps throughput."""
_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.001, 0.02
_WINDOW_SECONDS = 0.25
_MIN_TOPIC_COUNT = 32
"""Per window. Fewer devices could be waiting for replies, and a pause would only slow them."""


class ReadPacer:
    """Adapts the pause so that each read returns about `_TARGET_MESSAGE_COUNT` messages."""

    def __init__(self) -> None:
        self._topics: set[str] = set()
        self._message_count = 0
        self._window_end = self._busy_until = 0.0
        self._pause_seconds = _MIN_PAUSE_SECONDS

    def record_message(self, topic: str) -> None:
        """Count a message of the current read."""
        self._message_count += 1
        self._topics.add(topic)

    def compute_pause(self, now: float) -> float:
        """End the current read at monotonic time `now`, and return the pause in seconds, or 0."""
        message_count, self._message_count = max(self._message_count, 1), 0
        if len(self._topics) >= _MIN_TOPIC_COUNT and now < self._window_end:
            self._busy_until = self._window_end + _WINDOW_SECONDS
        if now >= self._window_end:
            self._topics, self._window_end = set(), now + _WINDOW_SECONDS
        if now >= self._busy_until:
            return 0.0
        pause = self._pause_seconds * min(_TARGET_MESSAGE_COUNT / message_count, 2)
        self._pause_seconds = min(max(pause, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)
        return self._pause_seconds if pause > _MIN_PAUSE_SECONDS else 0.0
