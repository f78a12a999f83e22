"""The interface between `DeviceRuntime` and the code that is specific to a kind of app."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from armful.engine.protocol.messages import DecisionMessage, Hello

DecisionT = TypeVar("DecisionT", bound=DecisionMessage)


class Controller(ABC, Generic[DecisionT]):
    """Follows decisions. The defaults suit a controller with no background work."""

    @abstractmethod
    def apply_decision(self, decision: DecisionT) -> None:
        """Follow `decision`, or raise `ValueError` with nothing changed. The lock is held."""

    @abstractmethod
    def dump_state(self) -> Any:
        """Return what to save across a reboot, as JSON values."""

    @abstractmethod
    def restore_state(self, decision: DecisionT, state: Any) -> None:
        """Resume from a saved decision and the result of `dump_state`, or raise `ValueError`."""

    @abstractmethod
    def is_decision_active(self) -> bool:
        """Whether picks count under the current decision."""

    def is_ready(self) -> bool:
        """Whether there is something to serve with."""
        return self.is_decision_active()

    def build_hello(self) -> Hello:
        return Hello()

    def start(self) -> None:
        """Start the background work."""

    def report_progress(self) -> None:
        """Spool whatever is reported periodically."""

    def stop(self) -> None:
        """Stop the background work that can spool events."""

    async def release_resources(self) -> None:
        """Run last, after the spool has closed."""

    def has_pending_events(self) -> bool:
        """Whether background work is about to spool events that `flush` must wait for."""
        return False

    def check_wait(self) -> bool:
        """Note that a caller waits for a model. Return False if the wait cannot succeed."""
        return True
