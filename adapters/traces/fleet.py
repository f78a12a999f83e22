"""A table's device, group, context and step columns, and the traces that they define."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armful.adapters.common.options import format_option
from armful.adapters.traces import cells
from armful.adapters.traces.batch import Batch
from armful.adapters.traces.recording import NO_DEVICE, expand_patterns, matches_pattern
from armful.adapters.traces.roles import has_role
from armful.adapters.traces.spill import Spill
from armful.adapters.traces.trace import Trace
from armful.engine.core.arrays import Floats, Ints
from armful.engine.protocol.messages import MAX_CONTEXTS


class CategoryEncoder(dict[str, int]):
    """Numbers a column's texts in order of first appearance, across batches."""

    def encode(self, batch: Batch, column: str) -> Ints:
        codes, texts = batch.encode_column(column)
        return np.array([self.setdefault(text, len(self)) for text in texts], np.int64)[codes]


def select_rows(
    batches: Iterable[Batch], column: str, patterns: Sequence[str], seen: dict[str, None]
) -> Iterator[Batch]:
    """Yield the rows whose `column` matches any of `patterns`. Adds every value to `seen`."""
    source = ""
    for batch in batches:
        source, (codes, texts) = batch.source, batch.encode_column(column)
        seen.update(dict.fromkeys(texts))
        is_match = [any(matches_pattern(text, pattern) for pattern in patterns) for text in texts]
        if len(selected := batch.filter_rows(np.array(is_match)[codes])):
            yield selected
    expand_patterns(source, column, patterns, seen)


class StepEncoder:
    """Maps each step to a sort key. The first row decides the `kind` of the column.

    A "number" or an ISO "time" is its own key. A "date" in another format, where day and month
    are ambiguous, and other "text" are numbered in order of first appearance.
    """

    def __init__(self, column: str) -> None:
        self.column, self.kind, self._texts = column, "", CategoryEncoder()
        self._last_keys: dict[int, float] = {}

    def encode_in_order(self, batch: Batch, devices: Ints) -> Floats:
        """As `encode`, but each device's steps must increase. Times may repeat."""
        if self.kind == "text":  # the file's order stands
            return np.zeros(len(batch))
        keys, order = self.encode(batch), np.argsort(devices, kind="stable")
        present, starts, counts = np.unique(devices[order], return_index=True, return_counts=True)
        previous = np.roll(keys[order], 1)
        previous[starts] = [self._last_keys.get(device, -np.inf) for device in present.tolist()]
        is_time = self.kind in ("time", "date") or has_role(self.column, "time")
        is_unordered = keys[order] < previous if is_time else keys[order] <= previous
        if self.kind != "text" and is_unordered.any():
            raise batch.build_error(
                int(order[is_unordered].min()),
                self.column,
                "this step repeats or goes back. Sort the rows by time, or name the devices' "
                f"column with {format_option('device_column')}. To keep the file's order, add "
                f"{format_option('ignore', [self.column])}.",
            )
        last_keys = keys[order[starts + counts - 1]]
        self._last_keys.update(zip(present.tolist(), last_keys.tolist(), strict=True))
        return keys

    def encode(self, batch: Batch) -> Floats:
        if not self.kind:
            head = batch.get_head(1)
            if not np.isnan(head.parse_numbers_or_nan([self.column])).any():
                self.kind = "number"
            elif cells.parse_times(head.cells[self.column]) is not None:
                self.kind = "time"
            else:
                self.kind = "date" if cells.DATE.search(head.get_texts(self.column)[0]) else "text"
        if self.kind == "number":
            return batch.parse_numbers([self.column])[:, 0]
        if self.kind in ("date", "text"):
            return self._texts.encode(batch, self.column).astype(np.float64)
        if (times := self._parse_times(batch, len(batch))) is None:
            raise batch.build_error(
                bisect_left(
                    range(len(batch)),
                    True,
                    key=lambda row: self._parse_times(batch, row + 1) is None,
                ),
                self.column,
                "this is not a time like the first row's. Write them all as 2024-01-31T12:00:00.",
            )
        return times

    def _parse_times(self, batch: Batch, row_count: int) -> Floats | None:
        times = cells.parse_times(batch.cells[self.column][:row_count])
        return None if times is None or np.isnan(times).any() else times


class FleetEncoder:
    """Encodes each row's device and context, and records each device's group."""

    def __init__(self, columns: Mapping[str, str], is_device_explicit: bool) -> None:
        self._columns, self._is_device_explicit = columns, is_device_explicit
        self.devices, self.contexts = CategoryEncoder(), {"": 0}
        self.has_excess_contexts = False
        self._ids_by_casefold: dict[str, str] = {}
        self.groups: dict[int, str] = {}

    def encode_devices(self, batch: Batch) -> Ints:
        devices, known_count = np.zeros(len(batch), np.int64), len(self.devices)
        if column := self._columns.get("device"):
            devices = self.devices.encode(batch, column)
            for name in () if self._is_device_explicit else list(self.devices)[known_count:]:
                if (other := self._ids_by_casefold.setdefault(name.casefold(), name)) != name:
                    raise batch.build_error(
                        int((devices == self.devices[name]).argmax()),
                        column,
                        f"the ids {other!r} and {name!r} differ only in case. Correct one, or add "
                        f"{format_option('device_column', column)} if they are different devices.",
                    )
        if column := self._columns.get("group"):
            codes, names = cells.encode_texts(batch.cells[column])
            for row in np.sort(np.unique(devices * len(names) + codes, return_index=True)[1]):
                name = names[codes[row]]
                if (group := self.groups.setdefault(int(devices[row]), name)) != name:
                    raise batch.build_error(
                        row,
                        column,
                        f"this device is in both {group!r} and {name!r}, but a device has one "
                        f"group. Add {format_option('context_column', column)} or "
                        f"{format_option('ignore', [column])}.",
                    )
        return devices

    def encode_contexts(self, batch: Batch) -> Ints:
        """As on a live engine, contexts after the first MAX_CONTEXTS count as no context."""
        if "context" not in self._columns:
            return np.zeros(len(batch), np.int64)
        codes, names = cells.encode_texts(batch.cells[self._columns["context"]])
        for name in names:
            if len(self.contexts) <= MAX_CONTEXTS:
                self.contexts.setdefault(name, len(self.contexts))
            self.has_excess_contexts |= name not in self.contexts
        return np.array([self.contexts.get(name, 0) for name in names], np.int64)[codes]

    def build_traces(
        self,
        arms: Sequence[str],
        losses: Spill,
        step_counts: Ints,
        contexts: NDArray[np.uint8] | None,
        get_keys: Callable[[slice], Floats] | None,
    ) -> dict[str, Trace]:
        """Split rows that are sorted by device into traces of `step_counts` rows.

        `get_keys` returns the sort keys of a range of rows. Without it, all devices start together.
        """
        ranges = to_ranges(step_counts)
        aligned = align_steps(ranges, get_keys) if get_keys and len(ranges) > 1 else None
        arm_names, context_names, traces = tuple(arms), tuple(self.contexts), {}
        for index, (device, rows) in enumerate(
            zip(self.devices or [NO_DEVICE], ranges, strict=True)
        ):
            steps = next(aligned) if aligned else np.zeros(1, np.int64)
            has_gaps = steps[-1] - steps[0] >= len(steps)
            traces[device] = Trace(
                arm_names,
                losses.get_rows(rows.start, rows.stop),
                contexts[rows] if contexts is not None and len(context_names) > 1 else None,
                context_names,
                self.groups.get(index, ""),
                int(steps[0]),
                steps.astype(np.min_scalar_type(steps[-1])) if has_gaps else None,
            )
        return traces


def to_ranges(row_counts: Ints) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise([0, *np.cumsum(row_counts).tolist()])]


def align_steps(ranges: list[slice], get_keys: Callable[[slice], Floats]) -> Iterator[Ints]:
    """Yield each device's fleet steps: the rank of its keys among the keys of all devices.

    A time that a device repeats takes as many fleet steps as its longest run on any device.
    """
    distinct_keys = merge_distinct(map(get_keys, ranges))

    def rank_keys(rows: slice) -> tuple[Ints, Ints]:
        keys = get_keys(rows)
        repeats = np.arange(len(keys)) - np.searchsorted(keys, keys)
        return np.searchsorted(distinct_keys, keys), repeats

    run_lengths = np.ones(len(distinct_keys), np.int64)
    for ranks, repeats in map(rank_keys, ranges):
        np.maximum.at(run_lengths, ranks, repeats + 1)
    first_steps = np.cumsum(run_lengths) - run_lengths
    for ranks, repeats in map(rank_keys, ranges):
        yield first_steps[ranks] + repeats


def merge_distinct(blocks: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """Return the sorted distinct values of all `blocks`, in memory proportional to the result."""

    def merge() -> None:
        keys = np.concatenate(parts)
        parts.clear()
        keys.sort(kind="stable")  # fast on runs that are already sorted
        parts.append(keys[np.append(True, keys[1:] != keys[:-1])])

    parts: list[NDArray[Any]] = []
    pending_count = 0
    for block in blocks:
        parts.append(block)
        pending_count += len(block)
        if pending_count > len(parts[0]):  # geometric merging keeps the total time linear
            merge()
            pending_count = 0
    merge()
    return parts[0]
