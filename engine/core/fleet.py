"""Fleet statistics: the sum of additive arrays that each device contributes.

Each device owns its contribution, which is committed with its ledger. The total is a derived
cache, so a retry or a restart cannot count a device twice.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import repeat
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct

from armful.engine.core.arrays import Floats
from armful.engine.protocol.errors import ArmfulError

MAX_CONTRIBUTION_VALUES = 65_536
MAX_CONTRIBUTION_KEYS = 1024
MAX_CONTRIBUTION_MAGNITUDE = 1e12

_MAX_SQUARED_NORM = MAX_CONTRIBUTION_MAGNITUDE**2

ArmKey = tuple[str, str | None]
"""An arm's name and version, which identify it across devices."""
Shapes = tuple[tuple[str, tuple[int, ...]], ...]
"""The key and the shape of each array."""


class Contribution(Struct, frozen=True):
    """One device's statistics. The arm axes of `arrays` follow the order of `arms`."""

    arms: tuple[ArmKey, ...]
    shapes: Shapes
    values: Floats
    """The arrays of `shapes`, flattened and concatenated."""

    @property
    def arrays(self) -> dict[str, Floats]:
        """Views of `values`, by key."""
        arrays, start = {}, 0
        for key, shape in self.shapes:
            arrays[key] = self.values[start : (start := start + prod(shape))].reshape(shape)
        return arrays


class FleetStatistics(Struct, frozen=True):
    """The statistics of the other devices, in the arm order of the receiving device."""

    totals: Mapping[str, Floats]
    """For each key, the element-wise sum over the other devices."""
    counts: Mapping[str, Floats]
    """For each key and element, the number of other devices whose value is not zero."""
    device_count: int
    """The number of other devices that contribute."""


def flatten_arrays(arrays: Mapping[str, Any]) -> tuple[Shapes, Floats]:
    """Return the shapes of `arrays` in the order of their keys, and a copy of all their values."""
    keys = sorted(arrays)
    parts = [np.asarray(arrays[key], np.float64) for key in keys]
    shapes = tuple(zip(keys, [part.shape for part in parts], strict=True))
    return shapes, np.concatenate([part.ravel() for part in parts] or [np.zeros(0)])


def build_contribution(arms: tuple[ArmKey, ...], arrays: Mapping[str, Any]) -> Contribution | None:
    """Validate and copy the result of `get_fleet_statistics`. Return None if it is empty."""
    if not isinstance(arrays, (dict, Mapping)) or not all(map(isinstance, arrays, repeat(str))):
        raise ArmfulError("get_fleet_statistics() must return a dict of arrays with text keys")
    if not arrays:
        return None
    shapes, values = flatten_arrays(arrays)
    contribution = Contribution(arms, _validate_shapes(shapes, len(arms)), values)
    # One pass: the sum of squares bounds every element, and is NaN if any element is.
    if not np.vdot(values, values) <= _MAX_SQUARED_NORM:
        for key, array in contribution.arrays.items():
            if not (np.abs(array) <= MAX_CONTRIBUTION_MAGNITUDE).all():
                raise ArmfulError(
                    f"fleet statistic {key!r} must be finite, with a magnitude of at most "
                    f"{MAX_CONTRIBUTION_MAGNITUDE:g}"
                )
    return contribution


@lru_cache(maxsize=256)
def _validate_shapes(shapes: Shapes, arm_count: int) -> Shapes:
    for key, shape in shapes:
        if not 1 <= len(shape) <= 3 or shape[:-1] != (arm_count,) * (len(shape) - 1):
            raise ArmfulError(
                f"fleet statistic {key!r} has shape {shape}. Expected [field], "
                f"[arm, field] or [arm, arm, field], with {arm_count} arms"
            )
    value_count = sum(prod(shape) for _, shape in shapes)
    if value_count > MAX_CONTRIBUTION_VALUES or len(shapes) > MAX_CONTRIBUTION_KEYS:
        raise ArmfulError(
            f"fleet statistics may have at most {MAX_CONTRIBUTION_VALUES} values in "
            f"{MAX_CONTRIBUTION_KEYS} keys, not {value_count} in {len(shapes)}"
        )
    return shapes
