"""The interface through which the checks use each kind of app."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol

from numpy.random import Generator

from armful.adapters.checks.case import Case
from armful.adapters.simulation.kernel import Kernel
from armful.engine.core.arrays import Ints
from armful.engine.core.policy import Needs
from armful.engine.sessions.learner import PolicyType


class CheckEnvironment(Protocol):
    """Generates apps, traces and overriding decisions for one kind of app."""

    unit: ClassVar[str]
    """What a policy chooses: "arm" or "action"."""

    def list_boundary_apps(self, needs: Needs) -> list[Any]:
        """Return apps of many sizes and extreme costs, smallest first."""

    def list_typical_apps(self, needs: Needs) -> list[Any]:
        """Return a few apps in which a random choice seldom serves the best arm."""

    def list_changed_apps(self, app: Any) -> list[Any]:
        """Return config changes of `app`. The first adds a last arm, the second removes one."""

    def list_simpler_apps(self, app: Any) -> Iterator[Any]:
        """Yield the candidates for shrinking a failing case of `app`."""

    def set_horizon(self, app: Any, steps: int) -> Any:
        """Return `app` with a horizon of `steps`, if this kind has horizons."""

    def list_arm_names(self, app: Any) -> Sequence[str]:
        """Return the names of the arms or actions of `app`."""

    def describe_app(self, app: Any) -> str:
        """Describe `app` for a failure report."""

    def build_problem(self, app: Any, case: Case) -> Any:
        """Return the problem of `app` on the device of `case`."""

    def generate_trace(self, case: Case, problem: Any, rng: Generator) -> tuple[Any, Ints]:
        """Return an endless trace, and the best column of each table row, or -1 if none is."""

    def create_kernel(self, case: Case, trace: Any, problem: Any) -> Kernel:
        """Return the simulated device's kernel."""

    def create_override_decision(self, problem: Any, previous: Any, rng: Generator) -> Any:
        """Return a decision as the engine makes it without the policy, or None if it cannot."""


def get_environment(policy: PolicyType) -> CheckEnvironment:
    """Return the environment for the kind of `policy`."""
    # Imported here, since each loads its own compiled kernel.
    if policy.kind == "staged":
        from armful.adapters.checks.staged_environment import StagedEnvironment

        return StagedEnvironment()
    from armful.adapters.checks.hosting_environment import HostingEnvironment

    return HostingEnvironment()
