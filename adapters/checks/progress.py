"""The progress of the checks, in memory that the worker process shares with its parent."""

import time
from multiprocessing.sharedctypes import RawArray

CALL_TIMEOUT_SECONDS = 20.0

_MAX_CASE_BYTES = 4096


class Progress:
    """The current case and decision, and the deadline for the next update."""

    def __init__(self) -> None:
        self._values = RawArray("d", 3)
        self._case = RawArray("c", _MAX_CASE_BYTES)

    @property
    def case(self) -> str:
        """The description of the current case."""
        return bytes(self._case.value).decode(errors="replace")

    @property
    def is_overdue(self) -> bool:
        return bool(time.monotonic() > self._values[0])

    def start_case(self, description: str) -> None:
        """Record that the case with this `description` begins."""
        self._case.value = description.encode()[: _MAX_CASE_BYTES - 1]
        self.start_decision(0, 0)

    def start_decision(self, number: int, step: int) -> None:
        """Record that decision `number` begins at `step`. Number 0 is the policy's `start`."""
        self._values[:] = time.monotonic() + CALL_TIMEOUT_SECONDS, number, step

    def extend_deadline(self, seconds: float) -> None:
        """Allow `seconds` more until the next update."""
        self._values[0] += seconds

    def describe_position(self) -> str:
        """Describe the current decision."""
        _, number, step = self._values
        return f"at decision {number:,.0f}, step {step:,.0f}" if number else "at the start"
