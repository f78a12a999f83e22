"""A hosting app's settings."""

from collections import Counter
from collections.abc import Collection, Container
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct

from armful.engine.core.app import App, Cost, Count, Name, Positive
from armful.engine.hosting.problem import Problem, fits_memory
from armful.engine.protocol.errors import NoFeasibleArmError, format_suggestion

MAX_ARMS = 4096


class Arm(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A model that a device may host."""

    name: Name
    switch_cost: Cost | None = None
    uri: Annotated[str, Meta(max_length=4096)] | None = None
    sha256: Annotated[str, Meta(pattern="^[0-9a-fA-F]{64}$")] | None = None
    size_mb: Cost | None = None
    requires: tuple[Name, ...] = ()
    """The tags that a device needs to run this arm."""

    @property
    def version(self) -> str | None:
        """The identity of the model file: its sha256, or else its uri."""
        return self.sha256.lower() if self.sha256 else self.uri

    def is_supported(self, memory_mb: float | None, tags: Collection[str] | None) -> bool:
        """Return whether a device can run this arm. None means no constraint."""
        has_tags = tags is None or all(tag in tags for tag in self.requires)
        return has_tags and fits_memory([self.size_mb or 0.0], memory_mb)


class HostingApp(App, frozen=True, kw_only=True, tag="hosting", dict=True):
    """An app whose devices each host a few of `arms`."""

    arms: Annotated[tuple[Name | Arm, ...], Meta(min_length=1, max_length=MAX_ARMS)]
    policy: str = "auto"
    capacity: Positive = 2
    switch_cost: Cost = 1.0
    feedback_cost: Cost | None = None
    horizon: Positive | Literal["doubling"] | None = None
    """Unset means the trace's length in replay, and doubling on a live device."""
    max_switches_per_day: Count | None = None
    max_feedback_per_day: Count | None = None
    default_arm: Name | None = None
    fallback_arm: Name | None = None
    loss: Name | None = None
    """The name of the function that computes a loss from a prediction and a label."""

    def __post_init__(self) -> None:
        super().__post_init__()
        names = Counter(arm if isinstance(arm, str) else arm.name for arm in self.arms)
        if duplicates := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"arms lists {duplicates[0]!r} twice; give each arm its own name")
        for key, name in (("default_arm", self.default_arm), ("fallback_arm", self.fallback_arm)):
            if name is not None and name not in names:
                raise ValueError(f"{key} {name!r} is not in arms. {format_suggestion(name, names)}")

    @cached_property
    def arms_by_name(self) -> dict[str, Arm]:
        """Every arm by name, in order."""
        arms = (Arm(arm) if isinstance(arm, str) else arm for arm in self.arms)
        return {arm.name: arm for arm in arms}

    def get_switch_cost(self, name: str) -> float:
        """Return the cost of loading the arm `name`, in units of scaled loss."""
        arm = self.arms_by_name.get(name)
        return self.switch_cost if arm is None or arm.switch_cost is None else arm.switch_cost

    def get_fallback_arm(self, memory_mb: float | None, tags: Collection[str] | None) -> Arm | None:
        """Return the fallback arm, unless a device with `memory_mb` and `tags` cannot run it."""
        arm = self.arms_by_name.get(self.fallback_arm or "")
        return arm if arm and arm.is_supported(memory_mb, tags) else None

    def build_problem(
        self,
        *,
        steps: int | None = None,
        full_feedback: bool = True,
        without: Container[str] = (),
        memory_mb: float | None = None,
        tags: Collection[str] | None = None,
        preloaded: str | None = None,
        use_fallback: bool = True,
    ) -> Problem:
        """Return one device's problem, or raise `NoFeasibleArmError`.

        `steps` is the length of the run, if known. `without` names arms that failed to load; it
        is ignored if it would leave none. `memory_mb` and `tags` describe the device, and None
        means no constraint. `preloaded` is the default arm if the app names none. Without
        `use_fallback`, the fallback arm is an ordinary arm.
        """
        fallback = self.get_fallback_arm(memory_mb, tags) if use_fallback else None
        free_mb = memory_mb
        if fallback and memory_mb is not None:
            free_mb = max(memory_mb - (fallback.size_mb or 0.0), 0.0)
        supported = [
            arm
            for arm in self.arms_by_name.values()
            if arm is fallback or arm.is_supported(free_mb, tags)
        ]
        if not supported:
            raise NoFeasibleArmError(self._format_no_feasible_arm(memory_mb, tags))
        arms = [arm for arm in supported if arm.name not in without] or supported
        indices = {arm.name: index for index, arm in enumerate(arms)}
        sizes_mb = tuple(0.0 if arm is fallback else arm.size_mb or 0.0 for arm in arms)
        if fits_memory(sizes_mb, free_mb):
            free_mb, sizes_mb = None, ()
        capacity = max_capacity = min(self.capacity, len(arms))
        descending_sizes = sorted(sizes_mb, reverse=True)
        while not fits_memory(descending_sizes[:capacity], free_mb):
            capacity -= 1
        versions = tuple(arm.version for arm in arms)
        return Problem(
            tuple(indices),
            capacity,
            tuple(0.0 if arm is fallback else self.get_switch_cost(arm.name) for arm in arms),
            self.feedback_cost if full_feedback and capacity < len(arms) else None,
            None if isinstance(self.horizon, str) else self.horizon or steps,
            versions if any(versions) else (),
            indices.get(self.default_arm or "", indices.get(preloaded or "")),
            indices.get(fallback.name) if fallback else None,
            free_mb,
            sizes_mb,
            max_capacity - capacity,
        )

    def _format_no_feasible_arm(self, memory_mb: float | None, tags: Collection[str] | None) -> str:
        runnable = [arm for arm in self.arms_by_name.values() if arm.is_supported(None, tags)]
        if not runnable:
            arm = min(self.arms_by_name.values(), key=lambda arm: len(arm.requires))
            return (
                f"No arm can run on a device with tags {sorted(tags or ())}: every arm requires "
                f"another tag. For example, {arm.name!r} requires {list(arm.requires)}."
            )
        arm = min(runnable, key=lambda arm: arm.size_mb or 0.0)
        return (
            f"No arm fits in memory_mb = {memory_mb:g}: the smallest that the device can run, "
            f"{arm.name!r}, has size_mb = {arm.size_mb:g}."
        )
