"""The part of a simulated device that depends on the kind of app."""

from typing import Any, Protocol

from msgspec import Struct

from armful.adapters.simulation.label_sampling import LabelSampling
from armful.engine.core.arm_change import ArmChange
from armful.engine.core.arrays import Ints
from armful.engine.core.ledger import Ledger


class SimulatedLease(Struct, frozen=True, gc=False):
    """What a device did under one decision."""

    decision: Any
    start: int
    """The device's step count when the lease began."""
    steps: int
    observation: Any
    """The labelled steps, whether or not their labels are due."""
    served: Ints
    """For each step, the trace column of the arm that served, or of a round's last action."""
    hosted: tuple[int, ...] = ()
    """The trace columns of the hosted arms."""
    switching_cost: float = 0.0
    rounds: Any = None
    """In a staged app, an observation of every round, labelled or not."""


class Kernel(Protocol):
    """Follows decisions over one device's trace, in compiled code."""

    hosted: tuple[int, ...]
    """The hosted arms, as indices of the problem."""
    sampling: LabelSampling

    def run_lease(
        self, decision: Any, start: int, step_count: int, seed: int, ledger: Ledger
    ) -> SimulatedLease:
        """Serve `step_count` steps from `start` with the lease's `seed`, and charge `ledger`."""

    def set_problem(self, problem: Any, change: ArmChange, trace: Any = None) -> None:
        """Continue with `problem`, and with another `trace` if one is given."""
