"""One policy instance for one device. Replay and the live engine both drive this class."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from hashlib import blake2b
from typing import Any, Generic, Protocol

import numpy as np
from msgspec.structs import asdict

from armful.engine import state
from armful.engine.core.app import App
from armful.engine.core.arm_change import ArmChange
from armful.engine.core.fleet import ArmKey, Contribution, build_contribution
from armful.engine.core.policy import BasePolicy, DecisionT, Needs, Now, ObservationT
from armful.engine.core.validation import convert_to_struct
from armful.engine.protocol.errors import ArmfulError, InvalidDecisionError
from armful.engine.protocol.serve_rule import hash_offset

PolicyType = type[BasePolicy[Any, Any, Any]]
FindPolicy = Callable[[str], PolicyType]


class AnyProblem(Protocol[DecisionT]):
    """The interface that the problems of every kind of app share."""

    @property
    def arm_keys(self) -> tuple[ArmKey, ...]:
        """The identity of each arm or action across devices."""

    def validate_decision(self, decision: DecisionT, /) -> DecisionT:
        """Return `decision` with plain Python values, or raise `InvalidDecisionError`."""

    def find_unmet_requirement(self, needs: Needs, /) -> str:
        """Return a description of the first of `needs` that is not met, or ""."""


def derive_device_seed(seed: int, device: str) -> int:
    """Return the seed of one device's policy, from the app's `seed` and the device's id."""
    return int.from_bytes(blake2b(f"{seed}/{device}".encode(), digest_size=8).digest())


def derive_lease_seed(device_seed: int, decision_id: int) -> int:
    """Return the seed of the random draws that a device makes under one decision."""
    return hash_offset(device_seed & 0xFFFFFFFF, decision_id & 0x7FFFFFFF)


class Learner(Generic[DecisionT, ObservationT]):
    """Starts or restores a policy, and validates what it returns."""

    def __init__(
        self,
        policy: PolicyType,
        app: App,
        problem: AnyProblem[DecisionT],
        device: str,
        saved: bytes | None = None,
    ) -> None:
        """Start `policy` on `problem`, or restore it from `saved`, the result of `save`."""
        if policy.kind != app.kind:
            raise ArmfulError(
                f"policy {app.policy!r} is for {policy.kind} apps, and this is a {app.kind} one"
            )
        if saved is None:
            _check_requirements(policy, app.policy, problem)
        self.policy = build_policy(policy, app.policy, app.params)
        self._name, self._initial_parameters = app.policy, repr(asdict(self.policy))
        self.problem = problem
        self.seed = derive_device_seed(app.seed, device)
        if saved is None:
            self.policy.attach(problem, np.random.default_rng(self.seed))
            self.policy.start()
        else:
            attributes = state.load(saved, policy.state_version, policy.migrate_state)
            for name, value in attributes.items():
                setattr(self.policy, name, value)
            self.policy.attach(problem, self.policy.rng)

    def observe(self, observation: ObservationT) -> None:
        """Pass one lease's new labels to the policy."""
        self.policy.observe(observation)

    def decide(self, now: Now) -> DecisionT:
        """Return the policy's validated decision."""
        try:
            return self.problem.validate_decision(self.policy.decide(now))
        except InvalidDecisionError as error:
            raise InvalidDecisionError(
                f"policy {self._name!r}, at step {now.step}: {error}"
            ) from None

    def adapt(self, problem: AnyProblem[DecisionT], change: ArmChange) -> None:
        """Move the policy to `problem`. `change` maps the previous problem's arms to it."""
        _check_requirements(type(self.policy), self._name, problem)
        self.problem = problem
        self.policy.attach(problem, self.policy.rng)
        self.policy.adapt(change)

    def get_contribution(self) -> Contribution | None:
        """Return a validated copy of the policy's fleet statistics, or None if it has none."""
        return build_contribution(self.problem.arm_keys, self.policy.get_fleet_statistics())

    def save(self) -> bytes:
        """Return the policy's encoded state."""
        attributes = {name: value for name, value in vars(self.policy).items() if name != "problem"}
        parameters = asdict(self.policy)
        # A parameter that the policy modifies, such as a decaying rate, is part of its state.
        if repr(parameters) != self._initial_parameters:
            attributes |= parameters
        return state.dump(attributes, self.policy.state_version)

    def encode_note(self, note: Any) -> bytes:
        """Return a decision's `note` in its stored form."""
        return state.dump(note, self.policy.state_version)

    def decode_note(self, data: bytes) -> Any:
        """Invert `encode_note`, migrating a note of an earlier state version."""
        return state.load(data, self.policy.state_version, self.policy.migrate_note)


def build_policy(
    policy: PolicyType, name: str, params: Mapping[str, Any]
) -> BasePolicy[Any, Any, Any]:
    """Return an instance of `policy` with validated `params`. Errors call it `name`."""
    try:
        return convert_to_struct(deepcopy(params), policy, "parameter")
    except ArmfulError as error:
        fields = policy.__struct_fields__
        unannotated = [key for key in params if hasattr(policy, key) and key not in fields]
        hint = (
            f" To make it a parameter, annotate it, as in `{unannotated[0]}: int = 1`."
            if unannotated
            else ""
        )
        raise ArmfulError(f"policy {name!r}: {error}{hint}") from None


def find_unmet_requirement(policy: PolicyType, problem: AnyProblem[Any] | None) -> str:
    """Return a description of what `policy` needs and `problem` lacks, or ""."""
    return "" if problem is None else problem.find_unmet_requirement(policy.needs)


def _check_requirements(policy: PolicyType, name: str, problem: AnyProblem[Any]) -> None:
    if requirement := find_unmet_requirement(policy, problem):
        raise ArmfulError(f"policy {name!r} needs {requirement}")
