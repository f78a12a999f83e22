"""The running total of the contributions of one app's devices.

Every sum is a region of one flat array, so that an update or a query takes the same few NumPy
calls however many keys the policy shares.
"""

from collections.abc import Collection
from heapq import nlargest
from math import prod

import numpy as np
from msgspec import Struct

from armful.engine.core.arrays import Floats, Ints
from armful.engine.core.fleet import (
    ArmKey,
    Contribution,
    FleetStatistics,
    Shapes,
)

MAX_SHARED_KEYS = 256
"""A device receives the totals of its own keys, and of this many of the most common keys."""

_MAX_CACHED_POSITIONS = 1 << 21
_SELECTION_OVERHEAD_POSITIONS = 64  # for each key

# The shape is in the key, because devices may run two versions of a policy during an upgrade.
_SumKey = tuple[str, int, int]  # name, number of dimensions, number of fields


class FlatTotal(Struct, frozen=True):
    """An aggregator's total, laid out as a `Contribution` is."""

    arms: tuple[ArmKey, ...]
    shapes: Shapes
    totals: Floats
    counts: Floats
    device_count: int


class _Sum(Struct):
    positions: Ints
    """The index in the flat arrays of each element, with the arms in the aggregator's order."""
    device_count: int = 0


class _Selection(Struct):
    """Some sums in one order of arms, flattened and concatenated."""

    positions: Ints
    parts: list[tuple[_SumKey, _Sum, slice, tuple[int, ...]]]


class FleetAggregator:
    def __init__(self) -> None:
        self.device_count = 0
        self._totals, self._counts = np.zeros(0), np.zeros(0)
        self._used_size = 0
        self._arm_indices: dict[ArmKey, int] = {}
        self._sums: dict[_SumKey, _Sum] = {}
        self._common_keys: tuple[_SumKey, ...] = ()
        self._query_count = self._cached_position_count = 0
        self._selections: dict[tuple[tuple[ArmKey, ...], Shapes], _Selection] = {}
        self._shared_selections: dict[tuple[tuple[ArmKey, ...], Shapes], _Selection] = {}

    @property
    def arms(self) -> tuple[ArmKey, ...]:
        """Every arm that a contribution or a query has named."""
        return tuple(self._arm_indices)

    def update(self, old: Contribution | None, new: Contribution | None) -> None:
        """Replace one device's contribution `old` with `new`. None stands for no contribution."""
        if old and new and old.shapes == new.shapes and old.arms == new.arms:
            positions = self._select_shapes(new.arms, new.shapes).positions
            self._totals.put(positions, self._totals.take(positions) + (new.values - old.values))
            is_set, was_set = new.values.astype(bool), old.values.astype(bool)
            if is_set.tobytes() != was_set.tobytes():
                self._counts[positions] += is_set.view(np.int8) - was_set.view(np.int8)
            return
        for each, sign in ((new, 1), (old, -1)):
            if each:
                self.device_count += sign
                self._add_values(each.arms, each.shapes, each.values, each.values != 0, sign)

    def add_total(self, total: FlatTotal, sign: int = 1) -> None:
        """Add another aggregator's `total`. `sign` -1 removes it."""
        if total.device_count:
            self.device_count += sign * total.device_count
            self._add_values(total.arms, total.shapes, total.totals, total.counts, sign)

    def get_statistics(
        self, arms: tuple[ArmKey, ...], exclude: Contribution | None = None
    ) -> FleetStatistics:
        """Return the total in the order of `arms`, less the device's own part, `exclude`."""
        if exclude is None:
            return self._build_statistics(self._select_shared_sums(arms, ()))
        if exclude.arms == arms:
            return self._build_statistics(self._select_shared_sums(arms, exclude.shapes), exclude)
        self.update(exclude, None)
        statistics = self._build_statistics(self._select_shared_sums(arms, exclude.shapes))
        self.update(None, exclude)
        return statistics

    def get_total(self) -> FleetStatistics:
        """Return every key's total, in the order of `self.arms`."""
        return self._build_statistics(self._select_sums(self.arms, self._sums))

    def _select_shared_sums(self, arms: tuple[ArmKey, ...], own_shapes: Shapes) -> _Selection:
        """Select the sums of `own_shapes`, then the `MAX_SHARED_KEYS` with most contributors."""
        sums = self._sums
        self._query_count += 1
        if not self._common_keys or MAX_SHARED_KEYS < len(sums) < 10 * self._query_count:
            self._query_count = 0
            self._common_keys = tuple(sums)
            if len(sums) > MAX_SHARED_KEYS:
                keys = nlargest(MAX_SHARED_KEYS, sums, key=lambda key: sums[key].device_count)
                self._common_keys = tuple(keys)
            self._shared_selections.clear()
        if (selection := self._shared_selections.get((arms, own_shapes))) is None:
            ordered_keys = dict.fromkeys((*_list_sum_keys(own_shapes), *self._common_keys))
            selection = self._select_sums(arms, [key for key in ordered_keys if key in sums])
            self._shared_selections[arms, own_shapes] = selection
        return selection

    def _build_statistics(
        self, selection: _Selection, own: Contribution | None = None
    ) -> FleetStatistics:
        """`selection` must start with the sums of `own`."""
        totals, counts = (
            self._totals.take(selection.positions),
            self._counts.take(selection.positions),
        )
        own_size = 0
        if own:
            own_size = len(own.values)
            totals[:own_size] -= own.values
            counts[:own_size] -= own.values.astype(bool)
        # Subtraction leaves rounding error in elements to which no device contributes.
        np.putmask(totals, counts <= 0.0, 0.0)
        totals_by_name, counts_by_name = {}, {}
        for key, entry, span, shape in selection.parts:
            if entry.device_count > 1 or span.start >= own_size:
                totals_by_name[key[0]] = totals[span].reshape(shape)
                counts_by_name[key[0]] = counts[span].reshape(shape)
        return FleetStatistics(totals_by_name, counts_by_name, self.device_count - bool(own))

    def _add_values(
        self, arms: tuple[ArmKey, ...], shapes: Shapes, totals: Floats, counts: Floats, sign: int
    ) -> None:
        selection = self._select_shapes(arms, shapes)
        self._totals[selection.positions] += sign * totals
        self._counts[selection.positions] += sign * counts
        for key, entry, *_ in selection.parts:
            entry.device_count += sign
            if entry.device_count == 0:
                del self._sums[key]
                self._handle_keys_changed()
                self._clear_selections()

    def _select_shapes(self, arms: tuple[ArmKey, ...], shapes: Shapes) -> _Selection:
        """Return the selection that matches flattened arrays of `shapes`. Create missing sums."""
        if (selection := self._selections.get((arms, shapes))) is None:
            keys = _list_sum_keys(shapes)
            selection = self._selections[arms, shapes] = self._select_sums(arms, keys)
        return selection

    def _select_sums(self, arms: tuple[ArmKey, ...], keys: Collection[_SumKey]) -> _Selection:
        arm_indices = self._arm_indices
        known_count = len(arm_indices)
        indices = np.array([arm_indices.setdefault(arm, len(arm_indices)) for arm in arms], int)
        if len(arm_indices) > known_count:
            self._reallocate(0)
        for key in keys:
            if key not in self._sums:
                self._sums[key] = _Sum(self._allocate_positions(key))
                self._handle_keys_changed()
        arrays, parts, start = [np.zeros(0, np.int64)], [], 0
        is_reordered = arms != self.arms
        for key in keys:
            positions = self._sums[key].positions
            for axis in range(positions.ndim - 1) if is_reordered else ():
                positions = positions.take(indices, axis)
            arrays.append(positions.ravel())
            span = slice(start, start := start + positions.size)
            parts.append((key, self._sums[key], span, positions.shape))
        if self._cached_position_count > _MAX_CACHED_POSITIONS:
            self._clear_selections()
        self._cached_position_count += start + _SELECTION_OVERHEAD_POSITIONS * (len(keys) + 1)
        return _Selection(np.concatenate(arrays), parts)

    def _get_shape(self, key: _SumKey) -> tuple[int, ...]:
        return (len(self._arm_indices),) * (key[1] - 1) + (key[2],)

    def _allocate_positions(self, key: _SumKey) -> Ints:
        shape = self._get_shape(key)
        if self._used_size + (size := prod(shape)) > len(self._totals):
            self._reallocate(size)
        self._used_size += size
        return np.arange(self._used_size - size, self._used_size).reshape(shape)

    def _reallocate(self, extra_size: int) -> None:
        """Move the sums to new flat arrays, with every known arm and no deleted sum."""
        totals, counts = self._totals, self._counts
        size = 3 * (extra_size + sum(prod(self._get_shape(key)) for key in self._sums)) // 2
        self._totals, self._counts, self._used_size = np.zeros(size), np.zeros(size), 0
        for key, entry in self._sums.items():
            old, entry.positions = entry.positions, self._allocate_positions(key)
            new = entry.positions[tuple(map(slice, old.shape))]
            self._totals[new], self._counts[new] = totals[old], counts[old]
        self._clear_selections()

    def _handle_keys_changed(self) -> None:
        self._shared_selections.clear()
        if len(self._sums) <= MAX_SHARED_KEYS:  # with more, they are ranked again periodically
            self._common_keys = ()

    def _clear_selections(self) -> None:
        self._selections.clear()
        self._shared_selections.clear()
        self._cached_position_count = 0


def _list_sum_keys(shapes: Shapes) -> list[_SumKey]:
    return [(name, len(shape), shape[-1]) for name, shape in shapes]
