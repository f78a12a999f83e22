"""The device's current problems, which it logs and sends to the engine for `armful status`."""

import logging
from math import inf
from time import monotonic

logger = logging.getLogger("armful.client")

_MAX_TEXT_LENGTH = 500


class FaultTracker:
    """At most one fault per key. Use it from the device's event loop only."""

    def __init__(self) -> None:
        self._faults: dict[str, tuple[str, float]] = {}

    def set_fault(
        self, key: str, text: str, duration: float = inf, error: BaseException | None = None
    ) -> None:
        """Hold `text` for `duration` seconds, and log it with `error`'s traceback if it is new."""
        if self._faults.pop(key, ("", 0.0))[0] != text:
            logger.warning("%s", text, exc_info=error)
        self._faults[key] = (text, monotonic() + duration)

    def clear_fault(self, key: str) -> None:
        self._faults.pop(key, None)

    def get_text(self) -> str:
        """Return the unexpired faults, latest first, within the wire's limit. "" if none."""
        now = monotonic()
        self._faults = {key: fault for key, fault in self._faults.items() if fault[1] > now}
        text = " ".join(fault[0] for fault in reversed(self._faults.values()))
        return text[:_MAX_TEXT_LENGTH].encode(errors="replace").decode()
