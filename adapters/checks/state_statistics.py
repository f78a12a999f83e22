"""Measuring a policy's state, whatever objects it consists of."""

import gc
from collections import deque
from math import isinf, isnan
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from msgspec import Struct

from armful.engine.core.policy import BasePolicy


class StateStatistics(Struct):
    """The measurements of one attribute."""

    value_count: int = 0
    """Excludes the values in a deque that has a `maxlen`."""
    nan_count: int = 0
    infinity_count: int = 0
    max_magnitude: float = 0.0
    """Of the finite values."""


def measure_state(policy: BasePolicy[Any, Any, Any]) -> dict[str, StateStatistics]:
    """Return the statistics of each attribute of the state of `policy`, by name."""
    return {
        name: _measure_value(value, {id(policy), id(policy.problem)})
        for name, value in vars(policy).items()
        if name not in ("problem", "rng")
    }


def _measure_value(root: Any, visited_ids: set[int]) -> StateStatistics:
    statistics, pending = StateStatistics(), [(root, True)]
    while pending:
        value, can_grow = pending.pop()
        value_count = 1
        if isinstance(value, float | np.floating):
            _add_number(statistics, float(value))
        elif isinstance(value, str | bytes | bytearray):
            value_count += len(value) // 8
        elif isinstance(value, np.ndarray):
            value_count = value.size
            if value.dtype.kind == "f":
                statistics.nan_count += int(np.isnan(value).sum())
                statistics.infinity_count += int(np.isinf(value).sum())
                _add_number(statistics, float(np.abs(value[np.isfinite(value)]).max(initial=0)))
        elif not (
            isinstance(value, int | type | ModuleType | FunctionType) or id(value) in visited_ids
        ):
            visited_ids.add(id(value))
            is_bounded = isinstance(value, deque) and value.maxlen is not None
            pending += [(child, can_grow and not is_bounded) for child in gc.get_referents(value)]
        statistics.value_count += value_count * can_grow
    return statistics


def _add_number(statistics: StateStatistics, number: float) -> None:
    if isnan(number):
        statistics.nan_count += 1
    elif isinf(number):
        statistics.infinity_count += 1
    else:
        statistics.max_magnitude = max(statistics.max_magnitude, abs(number))
