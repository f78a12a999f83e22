"""The baseline without learning: host the same arms at every step."""

from typing import Annotated

from msgspec import Meta

from armful import ArmChange, ArmfulError, Decision, Now, Policy, ServeRule, format_suggestion

# The decision never changes, but a live engine buffers a lease's losses until the lease ends.
LEASE_STEPS = 1000


class Fixed(Policy):
    """Always hosts the named arms. Of several, the device serves the one with the least loss."""

    learns = False
    allows_holdout = False
    max_open_leases = 8

    arms: Annotated[
        str | list[str],
        Meta(description="Arm names, separated by commas. If unset, the default or first arm."),
    ] = ""

    def start(self) -> None:
        names = self._parse_arm_names()
        for name in names:
            if name not in self.problem.arms:
                hint = format_suggestion(name, self.problem.arms)
                raise ArmfulError(f"policy 'fixed': there is no arm {name!r}. {hint}")
        slot_count = sum(self.problem.arms.index(n) != self.problem.fallback_arm for n in names)
        if slot_count > self.problem.max_capacity:
            raise ArmfulError(
                f"policy 'fixed': {slot_count} arms do not fit a capacity of "
                f"{self.problem.max_capacity}. Name fewer arms or raise the capacity."
            )

    def decide(self, now: Now) -> Decision:
        return Decision(self._select_arms(), LEASE_STEPS, ServeRule(carry=True))

    def adapt(self, change: ArmChange) -> None:
        """Skip the validation in `start`: a running device continues with the remaining arms."""

    def explain(self) -> str:
        return "always " + ", ".join(self.problem.arms[arm] for arm in self._select_arms())

    def _parse_arm_names(self) -> list[str]:
        if isinstance(self.arms, list):
            names = self.arms
        elif self.arms in self.problem.arms:
            names = [self.arms]
        else:
            names = [name.strip() for name in self.arms.split(",")]
        return [name for name in dict.fromkeys(names) if name]

    def _select_arms(self) -> list[int]:
        problem = self.problem
        named_arms = [problem.arms.index(n) for n in self._parse_arm_names() if n in problem.arms]
        return list(problem.select_feasible_arms(named_arms)) or [problem.default_arm or 0]
