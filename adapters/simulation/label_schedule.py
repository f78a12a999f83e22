"""When the labels of each lease reach the policy."""

from collections import deque
from typing import Any, Protocol

import numpy as np
from msgspec import Struct
from numpy.random import Generator

from armful.adapters.simulation.observations import (
    AnyObservation,
    convert_to_closed_lease,
    select_rows,
)
from armful.engine.core.arm_change import ArmChange
from armful.engine.hosting.decision import Observation

_NO_ROWS = np.empty(0, np.int64)


class LabelSchedule(Protocol):
    def add_lease(self, observation: AnyObservation, step_count: int) -> None:
        """Queue all labels of a lease that lasted `step_count` steps."""

    def take_due(self, step: int, max_open_leases: int) -> list[Any]:
        """Return the observations for the decision at `step`, oldest first."""

    def close_leases(self, change: ArmChange, problem: Any) -> list[Any]:
        """Return the final observations that precede the `change` to `problem`."""


class _PendingLease(Struct):
    observation: Any
    end: int
    """The device's step count when the lease ended."""
    delivered_count: int = 0


class DelayedLabels:
    """Each label arrives `delay` steps after its step."""

    def __init__(self, delay: int = 0) -> None:
        self._delay = delay
        self._closed: deque[_PendingLease] = deque()
        self._open: deque[_PendingLease] = deque()

    def add_lease(self, observation: AnyObservation, step_count: int) -> None:
        self._open.append(_PendingLease(observation, observation.start + step_count))

    def take_due(self, step: int, max_open_leases: int) -> list[Any]:
        due: list[Any] = []
        if self._closed:
            _take_labels(self._closed, step - self._delay, due, is_closed=True)
        _take_labels(self._open, step - self._delay, due, is_closed=False)
        while self._open and len(self._open) >= max_open_leases:  # the next lease counts as open
            due.append(self._close_oldest_lease())
        return due

    def close_leases(self, change: ArmChange, problem: Any) -> list[Any]:
        finals = [self._close_oldest_lease() for _ in range(len(self._open))]
        for lease in self._closed:
            rows = np.arange(lease.delivered_count, len(lease.observation.offsets))
            remaining = select_rows(lease.observation, rows, final=True)
            lease.observation = convert_to_closed_lease(remaining, change, problem)
            lease.delivered_count = 0
        self._closed = deque(lease for lease in self._closed if lease.observation is not None)
        return finals

    def _close_oldest_lease(self) -> Any:
        lease = self._open.popleft()
        final = select_rows(lease.observation, _NO_ROWS, final=True)
        lease.observation = convert_to_closed_lease(lease.observation, None)
        self._closed.append(lease)
        return final


def _take_labels(
    leases: deque[_PendingLease], before_step: int, due: list[Any], is_closed: bool
) -> None:
    """Move the labels of the steps before `before_step` from `leases` to `due`."""
    while leases and (lease := leases[0]).observation.start < before_step:
        observation, first_row = lease.observation, lease.delivered_count
        is_complete = lease.end <= before_step
        if is_complete and not first_row and not is_closed:
            due.append(observation)
        else:
            end_row = int(observation.offsets.searchsorted(before_step - observation.start))
            lease.delivered_count = end_row
            if end_row > first_row or (is_complete and not is_closed):
                rows = np.arange(first_row, end_row)
                due.append(select_rows(observation, rows, is_complete or is_closed))
        if not is_complete:
            break
        leases.popleft()


class IrregularLabels:
    """Labels as a live device may send them: lost, split, out of order and partly scored."""

    _LABELLED_SHARE = 0.9
    _UNSCORED_SHARE = 0.1
    _MAX_DELAY_DECISIONS = 3

    def __init__(self, rng: Generator) -> None:
        self._rng = rng
        self._lease_count = 0
        self._pending: list[tuple[int, Any]] = []

    def add_lease(self, observation: AnyObservation, step_count: int) -> None:
        rng, row_count = self._rng, len(observation.offsets)
        self._lease_count += 1
        # Some leases have no labels, and some have all of theirs at once, early or late.
        is_labelled = rng.random(row_count) < self._LABELLED_SHARE
        is_labelled &= rng.random() < self._LABELLED_SHARE
        is_early = is_labelled & (rng.random(row_count) < rng.integers(3) / 2)
        delays = sorted(rng.integers(self._MAX_DELAY_DECISIONS + 1, size=2).tolist())
        parts = ((is_early, False), (is_labelled & ~is_early, True))
        for delay, (is_selected, final) in zip(delays, parts, strict=True):
            if final or is_selected.any():
                part = select_rows(observation, np.flatnonzero(is_selected), final)
                if isinstance(part, Observation):
                    is_unscored = rng.random(part.losses.shape) < self._UNSCORED_SHARE
                    is_unscored[np.arange(len(part.served)), part.served] = False
                    part.losses[is_unscored] = np.nan
                self._pending.append((self._lease_count + delay, part))

    def take_due(self, step: int, max_open_leases: int) -> list[Any]:
        due = [part for count, part in self._pending if count <= self._lease_count]
        self._pending = [entry for entry in self._pending if entry[0] > self._lease_count]
        return due

    def close_leases(self, change: ArmChange, problem: Any) -> list[Any]:
        pending, self._pending = self._pending, []
        return [part for _, part in pending]
