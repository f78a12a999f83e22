"""A replay's regret and hosted arms over time, in a fixed number of bins for any trace length."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from armful.adapters.traces.trace import Trace
from armful.engine.core.arrays import Floats, Ints

if TYPE_CHECKING:  # importing it loads Numba
    from armful.adapters.simulation.kernel import SimulatedLease

BIN_COUNT = 400
MAX_TIMELINE_ARMS = 24
_MIN_BUFFERED_STEPS = 256


@dataclass(frozen=True)
class Timeline:
    """The share of each bin for which an arm was hosted and served, with a row per arm."""

    arms: list[str]
    hosted: Floats
    served: Floats
    other_arm_count: int
    """The number of least hosted arms that are summed in an extra last row."""


@dataclass(frozen=True)
class ReplayTimeSeries:
    edges: Ints
    """The bounds of the bins, in each device's own steps."""
    regret: Floats
    """The regret up to each edge, with a row per seed."""
    timeline: Timeline
    """Of the first seed."""


@dataclass
class _DeviceBuffer:
    """The leases of one device that have not been added to the bins."""

    trace: Trace
    best_column: int
    start: int = 0
    served: list[Ints] = field(default_factory=list)
    hosted_sets: list[tuple[int, tuple[int, ...], float]] = field(default_factory=list)
    """The first step, the columns and the switching cost of each successive set of arms."""
    feedback_steps: list[Ints] = field(default_factory=list)


class TimeSeriesRecorder:
    """Sums the leases of any number of devices, in any order, in vectorized batches."""

    def __init__(self, arms: tuple[str, ...], max_steps: int, feedback_cost: float) -> None:
        """`max_steps` is the length of the longest trace."""
        self._arms, self._max_steps, self._feedback_cost = arms, max_steps, feedback_cost
        self._bin_count = min(BIN_COUNT, max_steps)
        self._regret = np.zeros(self._bin_count)
        self._hosted = np.zeros((len(arms), self._bin_count))
        self._served = np.zeros((len(arms), self._bin_count))
        self._buffers: dict[str, _DeviceBuffer] = {}

    def add_device(self, device: str, trace: Trace, best_column: int, switch_cost: float) -> None:
        """Measure the regret of `device` against `best_column`, loaded once for `switch_cost`."""
        self._buffers[device] = _DeviceBuffer(trace, best_column)
        self._regret[0] -= switch_cost

    def record_lease(self, device: str, lease: "SimulatedLease") -> None:
        """Add the next `lease` of `device`."""
        buffer, end = self._buffers[device], lease.start + lease.steps
        buffer.served.append(lease.served)
        if not buffer.hosted_sets or lease.hosted != buffer.hosted_sets[-1][1]:
            buffer.hosted_sets.append((lease.start, lease.hosted, lease.switching_cost))
        if len(offsets := lease.observation.feedback_offsets):
            buffer.feedback_steps.append(lease.start + offsets)
        max_steps = max(_MIN_BUFFERED_STEPS, buffer.trace.block_steps // len(self._buffers))
        if end - buffer.start >= max_steps or end == len(buffer.trace):
            self._add_to_bins(buffer, end)
            self._buffers[device] = _DeviceBuffer(buffer.trace, buffer.best_column, end)

    def build_time_series(self) -> ReplayTimeSeries:
        """Return the sum over the devices, once each has reached the end of its trace."""
        edges = -(-np.arange(self._bin_count + 1) * self._max_steps // self._bin_count)
        regret = np.append(0.0, self._regret.cumsum())[None]
        return ReplayTimeSeries(edges, regret, self._build_timeline())

    def _get_bins(self, steps: Ints) -> Ints:
        return steps * self._bin_count // self._max_steps

    def _add_to_bins(self, buffer: _DeviceBuffer, end: int) -> None:
        losses, served = buffer.trace.losses[buffer.start : end], np.concatenate(buffer.served)
        bins = self._get_bins(np.arange(buffer.start, end))
        excess = losses[np.arange(len(losses)), served] - losses[:, buffer.best_column]
        starts, hosted_sets, switching_costs = zip(*buffer.hosted_sets, strict=True)
        self._regret += np.bincount(bins, excess, self._bin_count)
        np.add.at(self._regret, self._get_bins(np.array(starts)), switching_costs)
        if buffer.feedback_steps:
            feedback_bins = self._get_bins(np.concatenate(buffer.feedback_steps))
            np.add.at(self._regret, feedback_bins, self._feedback_cost)
        np.add.at(self._served.reshape(-1), served * self._bin_count + bins, 1.0)
        lengths = np.diff([*starts, end])
        for slot in range(max(map(len, hosted_sets))):
            slot_columns = [hosted[slot] if slot < len(hosted) else -1 for hosted in hosted_sets]
            columns = np.repeat(slot_columns, lengths)
            cells = (columns * self._bin_count + bins)[columns >= 0]
            np.add.at(self._hosted.reshape(-1), cells, 1.0)

    def _build_timeline(self) -> Timeline:
        ranked = np.lexsort((-self._served.sum(axis=1), -self._hosted.sum(axis=1)))
        count = MAX_TIMELINE_ARMS if len(ranked) > MAX_TIMELINE_ARMS + 1 else len(ranked)
        shown, others = np.sort(ranked[:count]), ranked[count:]

        def compute_shares(counts: Floats) -> Floats:
            rows = [counts[shown], counts[others].sum(axis=0)] if len(others) else [counts]
            shares: Floats = np.vstack(rows) / self._served.sum(axis=0)
            return shares.clip(max=1.0)

        names = [self._arms[column] for column in shown]
        hosted, served = compute_shares(self._hosted), compute_shares(self._served)
        return Timeline(names, hosted, served, len(others))
