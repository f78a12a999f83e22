"""The hosting problem as a policy sees it. It alone defines which sets of arms are feasible."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import zip_longest
from math import fsum

from msgspec import Struct

from armful.engine.core.arm_change import ArmChange
from armful.engine.core.fleet import ArmKey
from armful.engine.core.policy import Needs
from armful.engine.core.stored_names import stored_as
from armful.engine.hosting.decision import Decision
from armful.engine.hosting.decision_validation import normalize_decision
from armful.engine.protocol.errors import InvalidDecisionError

_ROUNDING_TOLERANCE = 1 + 1e-12  # so that sizes of 0.1 and 0.2 fit in 0.3


def fits_memory(sizes_mb: Iterable[float], memory_mb: float | None) -> bool:
    """Return whether the sum of `sizes_mb` is within `memory_mb`. None means no limit."""
    return memory_mb is None or fsum(sizes_mb) <= memory_mb * _ROUNDING_TOLERANCE


@stored_as("armful.engine.problem:Problem")
class Problem(Struct, frozen=True, omit_defaults=True, dict=True):
    """Host a feasible subset of `arms`. Costs are in units of scaled loss."""

    arms: tuple[str, ...]
    """The arms that this device can run."""
    capacity: int
    """The largest count, at least 1, at which every subset of `arms` is feasible."""
    switch_costs: tuple[float, ...]
    """The cost of loading each arm."""
    feedback_cost: float | None = None
    """None if full feedback is unavailable."""
    horizon: int | None = None
    """None if the number of steps is unknown."""
    versions: tuple[str | None, ...] = ()
    """Each arm's sha256, or else its uri; empty if none has either. A new version is a new arm."""
    default_arm: int | None = None
    """The arm to serve until another is shown to be better."""
    fallback_arm: int | None = None
    """The arm that is always loaded. It takes no slot, and its size and switch cost are 0."""
    memory_mb: float | None = None
    """The device's memory budget less the fallback arm's size, or None for no limit."""
    sizes_mb: tuple[float, ...] = ()
    """Each arm's size. Empty if `memory_mb` is None."""
    extra_slots: int = 0
    """The number of slots beyond `capacity`, which only sets of small enough arms can use."""

    @property
    def switch_cost(self) -> float:
        """The mean of `switch_costs`, for policies that model a single switch cost."""
        return sum(self.switch_costs) / len(self.switch_costs)

    @property
    def max_capacity(self) -> int:
        """The limit on the number of hosted arms, not counting the fallback arm."""
        return self.capacity + self.extra_slots

    @cached_property
    def arm_keys(self) -> tuple[ArmKey, ...]:
        """Each arm's name and version."""
        return tuple(zip_longest(self.arms, self.versions))

    @cached_property
    def arm_indices(self) -> dict[str, int]:
        """Each arm's index by name."""
        return {name: index for index, name in enumerate(self.arms)}

    def is_feasible(self, arms: Collection[int]) -> bool:
        """Return whether the device can host the distinct indices `arms` together."""
        if len(arms) <= self.capacity:
            return True
        if len(arms) - (self.fallback_arm in arms) > self.max_capacity:
            return False
        return fits_memory((self.sizes_mb[arm] for arm in arms), self.memory_mb)

    def select_feasible_arms(self, candidates: Iterable[int]) -> tuple[int, ...]:
        """Return a feasible set, taking each of `candidates` in order if it still fits."""
        selected: list[int] = []
        for arm in candidates:
            if arm not in selected and self.is_feasible([*selected, arm]):
                selected.append(arm)
        return tuple(selected)

    def get_arm_change(self, previous: "Problem") -> ArmChange:
        """Return the mapping from the arm indices of `previous` to this problem's."""
        indices = {key: index for index, key in enumerate(previous.arm_keys)}
        return ArmChange([indices.get(key) for key in self.arm_keys])

    def find_unmet_requirement(self, needs: Needs) -> str:
        """Return a description of the first of a policy's `needs` that is not met, or ""."""
        if self.capacity < needs.capacity:
            return (
                f"a capacity of {needs.capacity} or more, and as many arms. "
                "Raise the capacity or choose another policy."
            )
        if needs.full_feedback and self.feedback_cost is None:
            return (
                "full feedback. Set a feedback cost and a capacity below the number of arms; "
                "a live device must also offer full feedback in its hello."
            )
        return ""

    def restore_decision(self, decision: Decision) -> Decision:
        """Return a stored `decision` with the Python types that `validate_decision` gave it."""
        return normalize_decision(decision)

    def validate_decision(self, decision: Decision) -> Decision:
        """Return `decision` with plain Python values, or raise `InvalidDecisionError`."""
        decision = normalize_decision(decision)
        arms = decision.arms
        arm_count = len(self.arms)
        for arm in arms:
            if not 0 <= arm < arm_count:
                raise InvalidDecisionError(f"arms must be from 0 to {arm_count - 1}, not {arms}")
        if not 0 < len(set(arms)) == len(arms) or not self.is_feasible(arms):
            raise InvalidDecisionError(self._format_infeasible_arms(arms))
        if decision.full_feedback_at and self.feedback_cost is None:
            raise InvalidDecisionError(
                "full feedback is not on offer: problem.feedback_cost is None"
            )
        return decision

    def _format_infeasible_arms(self, arms: Sequence[int]) -> str:
        budget = "" if self.memory_mb is None else f" that fit in {self.memory_mb:g} MB"
        return f"arms must be 1 to {self.max_capacity} different arms{budget}, not {arms}"
