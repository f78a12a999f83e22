"""The port through which the engine runs plugin code outside its own process."""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct

from armful.engine.core.app import App
from armful.engine.core.policy import Now


class PolicyRequest(Struct):
    """One call of a device's policy: restore, observe, adapt, decide and save."""

    app: App
    device: str
    saved_state: bytes | None
    """None starts the policy."""
    saved_problem: Any
    """The problem that `saved_state` refers to."""
    observations: Sequence[Any]
    """Their notes are still encoded."""
    observed_problem: Any
    """The problem that `observations` refer to."""
    problem: Any
    now: Now | None
    """None requests no decision."""
    app_name: str = ""


class PolicyResult(Struct):
    """The outcome of a successful `PolicyRequest`."""

    decision: Any
    """Validated, with its note encoded. None if no decision was requested."""
    saved_state: bytes
    contribution: bytes
    """The encoded fleet statistics, empty if there are none."""
    explanation: str
    warning: str
    max_open_leases: int
    allows_holdout: bool


class PolicyFailure(Struct):
    """The outcome of a call that raised, timed out or ended its worker process."""

    message: str
    discard_observations: bool = False
    """True if the observations caused the failure, so that a retry would fail too."""


class LossRequest(Struct):
    """Pairs of a prediction and a label, for the plugin loss function named `loss`."""

    loss: str
    pairs: Sequence[tuple[Any, Any]]
    app_name: str = ""


class PolicyRunner(Protocol):
    """Runs third-party code with a timeout. No method raises because of that code."""

    def is_isolated(self, policy: str) -> bool:
        """Return whether `policy` needs `run`. The engine calls the others in its own process."""

    async def run(self, request: PolicyRequest) -> PolicyResult | PolicyFailure:
        """Call `run_policy(request, ...)` in a worker process. Calls may be concurrent."""

    async def compute_losses(self, request: LossRequest) -> list[float | str] | PolicyFailure:
        """Return each pair's loss or error message. After a failure, the engine retries later."""
