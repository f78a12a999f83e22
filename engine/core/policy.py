"""The policy API that every kind of app shares."""

from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct
from numpy.random import Generator

from armful.engine.core.arm_change import ArmChange
from armful.engine.core.arrays import Floats
from armful.engine.core.fleet import FleetStatistics
from armful.engine.core.stored_names import stored_as
from armful.engine.protocol.errors import ArmfulError

MAX_LEASE = 100_000
"""The maximum number of steps in one lease."""

ProblemT = TypeVar("ProblemT")
DecisionT = TypeVar("DecisionT")
ObservationT = TypeVar("ObservationT")


@stored_as("armful.engine.policy:Needs")
class Needs(Struct, frozen=True):
    """A policy's requirements. A problem that does not meet them is rejected before it runs."""

    capacity: int = 1
    full_feedback: bool = False


@stored_as("armful.engine.policy:Now")
class Now(Struct, frozen=True):
    """The state of the device and its fleet when a decision is due."""

    step: int
    """The number of steps or rounds so far, labelled or not."""
    hosted: tuple[int, ...] = ()
    """The indices of the hosted arms, which have no switch cost."""
    fleet: FleetStatistics | None = None
    """The other devices' statistics. None if fleet learning is off or no other device has any."""
    group: str = ""
    """The device's group, or "" if it has none."""


class BasePolicy(
    Struct,
    Generic[ProblemT, DecisionT, ObservationT],
    kw_only=True,
    dict=True,
    forbid_unknown_fields=True,
):
    """One device's learning algorithm.

    Annotated class fields are its parameters. Every other attribute of `self` is its state,
    which Armful saves and restores. `self.problem` and `self.rng` are set before `start`.
    """

    kind: ClassVar[str]
    needs: ClassVar[Needs] = Needs()
    learns: ClassVar[bool] = True
    """False for a policy that ignores losses by design."""
    trusts: ClassVar[tuple[str, ...]] = ()
    """Packages whose classes may run their own code, such as `__setstate__`, to be restored."""
    allows_holdout: ClassVar[bool] = True
    """False stops the engine from hosting the default arm in some leases to measure savings."""
    state_version: ClassVar[int] = 1
    """Increment this when the state or the notes change shape, and define the migrations."""
    max_open_leases: ClassVar[int] = 256
    """How many incomplete leases keep their note. Labels of older leases arrive without one."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        reserved = {"problem", "rng", *vars(BasePolicy), *BasePolicy.__annotations__}
        for name in sorted(reserved.intersection(vars(cls).get("__slots__", ()))):
            raise TypeError(
                f"{cls.__name__}.{name} is annotated, which would make it a parameter, and Armful "
                "uses that name. Remove the annotation, or rename the parameter"
            )

    def attach(self, problem: ProblemT, rng: Generator) -> None:
        """Set `self.problem` and `self.rng`. Armful calls this; a policy does not."""
        self.problem = problem
        self.rng = rng

    def start(self) -> None:
        """Initialize the state. Raise `ArmfulError` if the parameters do not fit the problem."""

    def decide(self, now: Now) -> DecisionT:
        """Return the next lease."""
        raise NotImplementedError(f"{type(self).__name__} must define decide(self, now)")

    def observe(self, observation: ObservationT, /) -> None:
        """Learn from one lease's new labels. All new labels arrive before each `decide`."""

    def adapt(self, change: ArmChange) -> None:
        """Update the state after `self.problem` has changed. The default calls `start`.

        Every earlier lease is final. Its late labels arrive with the new arm indices.
        """
        self.start()

    def get_fleet_statistics(self) -> Mapping[str, Floats]:
        """Return additive statistics of this device's own observations, for `Now.fleet`.

        Each array has the shape [field], [arm, field] or [arm, arm, field].
        """
        return {}

    @classmethod
    def migrate_state(cls, version: int, attributes: dict[str, Any]) -> dict[str, Any]:
        """Return the current form of the `attributes` that state version `version` saved.

        An instance of a class that no longer exists arrives as a `SimpleNamespace`.
        """
        raise ArmfulError(
            f"{cls.__name__} has state_version {cls.state_version}, and defines no migrate_state "
            f"for version {version}"
        )

    @classmethod
    def migrate_note(cls, version: int, note: Any) -> Any:
        """Return the current form of a decision's `note` that state version `version` saved."""
        return note

    def explain(self) -> str:
        """Return one line that explains the latest decision, for `armful status`."""
        return ""

    def caveat(self) -> str:
        """Return a one-line warning if the policy is unsuitable for this problem."""
        return ""
