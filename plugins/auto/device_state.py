"""The arrays that hold what one device has learned, and their changes of shape."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.random import Generator

from armful.engine.core.arm_change import ArmChange
from armful.engine.core.arrays import Floats, Ints
from armful.engine.core.fleet import ArmKey
from armful.engine.core.stored_names import stored_as
from armful.engine.hosting.problem import Problem
from armful.plugins.auto import layout as at
from armful.plugins.auto.kalman_filter import create_filters
from armful.plugins.auto.loss_moments import PRIOR_LABEL_COUNT

# Bounds the state and the fleet statistics. With up to 256 arms, it allows every context.
MAX_CONTEXT_ARM_PAIRS = 16_640
MAX_REMOVED_ARMS = 16


@stored_as("armful.plugins.auto:RemovedArm")
class RemovedArm(Struct, array_like=True):
    """What was learned about an arm that left the problem. A rollback restores it."""

    name: str
    version: str | None
    fields: Floats
    filters: Floats
    estimates: Floats


@stored_as("armful.plugins.auto:DeviceState")
class DeviceState(Struct):
    """The arrays that `layout` describes, with the names of their arms and contexts."""

    device: Floats
    arms: Floats
    filters: Floats
    estimates: Floats
    contexts: Floats
    context_indices: dict[str, int]
    arm_names: list[str]
    arm_versions: list[str | None]
    removed_arms: list[RemovedArm]

    @classmethod
    def create(cls, arm_count: int, rng: Generator) -> "DeviceState":
        """Return the state before any label. `set_problem` completes it."""
        device = np.zeros(at.DEVICE_FIELD_COUNT)
        device[at.PRIOR_COUNT] = PRIOR_LABEL_COUNT
        device[at.DENSITY_LABEL_COUNT] = device[at.DENSITY_STEP_COUNT] = 1.0
        arms = np.zeros((arm_count, at.ARM_FIELD_COUNT))
        arms[:, at.PERTURBATION] = rng.standard_normal(arm_count).clip(-4, 4)
        estimates, contexts = np.zeros((2, arm_count + 1, 2)), np.zeros((1, 2))
        return cls(
            device, arms, create_filters(arm_count), estimates, contexts, {"": 0}, [], [], []
        )

    @property
    def max_context_count(self) -> int:
        """The number of contexts that have estimates of their own, including ""."""
        return min(65, MAX_CONTEXT_ARM_PAIRS // len(self.arms))

    def set_problem(self, problem: Problem) -> None:
        """Copy the names, switch costs and sizes of the arms of `problem`."""
        self.arm_names, self.arm_versions = list(problem.arms), list(problem.versions)
        self.arms[:, at.SWITCH_COST] = problem.switch_costs
        self.arms[:, at.SIZE_MB] = problem.sizes_mb or 0.0
        if not self.device[at.MAX_LOSS]:
            # Until a loss is positive, the switch cost is the only indication of the unit.
            self.device[at.LOSS_UNIT] = max(1e-30, min(1.0, max(problem.switch_costs)) or 1.0)

    def index_contexts(self, names: Sequence[str], contexts: Ints) -> Ints:
        """Convert `contexts`, which index `names`, to indices of `self.contexts`. Add new names."""
        indices = self.context_indices
        if not all(map(indices.__contains__, names)):
            for context in sorted(set(contexts.tolist()), key=names.__getitem__):
                if names[context] not in indices and len(indices) < self.max_context_count:
                    indices[names[context]] = len(indices)
                    self.estimates = np.concatenate([self.estimates, 0 * self.estimates[:1]])
                    self.contexts = np.concatenate([self.contexts, np.zeros((1, 2))])
        return np.array([indices.get(name, 0) for name in names]).take(contexts)

    def change_arms(self, arm_keys: Sequence[ArmKey], change: ArmChange, rng: Generator) -> None:
        """Reorder the arms by `change`. Of `arm_keys`, restore those that were removed earlier."""
        removed = {(arm.name, arm.version): arm for arm in self.removed_arms}
        for index in sorted(set(range(len(self.arm_names))).difference(change.previous)):
            if self.arms[index, at.LABEL_COUNT]:
                key = self.arm_names[index], self.arm_versions[index] if self.arm_versions else None
                columns = self.arms[index], self.filters[:, index], self.estimates[:, index]
                removed[key] = RemovedArm(*key, *map(np.array, columns))

        previous_filters, has_labels = self.filters, bool(self.arms[:, at.IS_INITIALIZED].any())
        blank = self.create(len(arm_keys), rng)
        arms, filters = blank.arms, blank.filters
        estimates = np.zeros((len(self.estimates), len(arm_keys) + 1, 2))
        filters[:, at.SHARED] = previous_filters[:, at.SHARED]
        estimates[:, at.SHARED] = self.estimates[:, at.SHARED]
        means = previous_filters[:, :-1, at.LEVEL] + previous_filters[:, :-1, at.DRIFT]
        for index, (key, previous) in enumerate(zip(arm_keys, change.previous, strict=True)):
            if previous is not None:
                arms[index], filters[:, index] = self.arms[previous], previous_filters[:, previous]
                estimates[:, index] = self.estimates[:, previous]
            elif arm := removed.pop(key, None):
                arms[index], filters[:, index] = arm.fields, arm.filters
                estimates[: len(arm.estimates), index] = arm.estimates[: len(estimates)]
            else:
                # A new arm starts at the level of the best one, so that it is explored.
                filters[:, index, at.LEVEL] = means[:, means.sum(axis=0).argmin()]
                arms[index, at.IS_INITIALIZED] = has_labels
                arms[index, at.IS_NEW], arms[index, at.NEXT_TRIAL_STEP] = 1.0, at.UNSCHEDULED
        self.arms, self.filters = arms, filters
        context_count = self.max_context_count
        self.estimates, self.contexts = (
            estimates[: 1 + context_count],
            self.contexts[:context_count],
        )
        self.context_indices = dict(list(self.context_indices.items())[:context_count])
        self.removed_arms = list(removed.values())[-MAX_REMOVED_ARMS:]
