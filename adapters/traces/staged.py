"""Reading a staged trace: a row a round, with every action's feedback and loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armful.adapters.traces import cells
from armful.adapters.traces.batch import Batch, Table
from armful.adapters.traces.fleet import (
    FleetEncoder,
    StepEncoder,
    align_steps,
    select_rows,
    to_ranges,
)
from armful.adapters.traces.recording import NO_DEVICE, format_names, get_only_trace, normalize_name
from armful.adapters.traces.roles import find_column
from armful.adapters.traces.scale import Scale
from armful.adapters.traces.table import open_table
from armful.engine.core.arrays import Floats, Ints
from armful.engine.protocol.errors import ArmfulError, format_suggestion
from armful.engine.protocol.feedback import (
    MAX_FEEDBACKS,
    START,
    format_bin_name,
    format_feedback_limit_error,
    normalize_feedback,
)
from armful.engine.staged.app import StagedApp
from armful.engine.staged.problem import StagedProblem

Codes = NDArray[np.uint8]


@dataclass(frozen=True)
class StagedTrace:
    """Its actions are those of the app's problem, in that order."""

    feedbacks: Codes
    """A row a round. Column 0 is the start, and column 1 + a is action a."""
    names: Sequence[Sequence[str]]
    """For each of those columns, what its codes stand for."""
    losses: Floats
    """A row a round and a column an action, scaled to 0..1."""
    group: str = ""
    fleet_steps: Ints | None = None
    """Each round's fleet step, strictly increasing. None if they count up from 0."""

    def __len__(self) -> int:
        return len(self.losses)

    def get_fleet_steps(self, start: int, stop: int) -> Ints:
        """Return the fleet step of each round from `start` to `stop`, exclusive."""
        if self.fleet_steps is None:
            return np.arange(start, min(stop, len(self)))
        return self.fleet_steps[start:stop]


def read_staged_trace(source: Any, app: StagedApp, device: str | None = None) -> StagedTrace:
    """Return the trace of the only device in `source`, or that of `device`."""
    return get_only_trace("the staged trace", read_staged_traces(source, app, device))


def read_staged_traces(
    source: Any, app: StagedApp, device: str | None = None
) -> dict[str, StagedTrace]:
    """Return each device's rounds of `app` in `source`: a path, "-" or a data frame.

    `device` keeps one device's rows. With no device column, the one key is NO_DEVICE.
    """
    problem, scale = app.build_problem(), Scale(*app.loss_range)
    with open_table(source) as table:
        loss_columns = [_require_column(table, f"{action}.loss") for action in problem.actions]
        start = _match_column(table, START)
        columns = [_FeedbackColumn(start, START, problem.bins.get(START, ()))] + [
            _FeedbackColumn(_require_column(table, f"{a}.feedback"), a, problem.bins.get(a, ()))
            for a in problem.actions
        ]
        roles = {r: c for r in ("device", "group", "step") if (c := find_column(table.columns, r))}
        batches, fleet = table.batches, FleetEncoder(roles if "device" in roles else {}, False)
        if "device" in roles and device is not None:
            batches = select_rows(batches, roles["device"], [device], {})
        steps = StepEncoder(roles["step"]) if {"device", "step"} <= set(roles) else None
        parts = [
            (
                batch.parse_losses(loss_columns, scale),
                np.column_stack([column.read(batch) for column in columns]),
                (devices := fleet.encode_devices(batch)),
                steps.encode_in_order(batch, devices) if steps else np.empty(0),
            )
            for batch in batches
        ]
    if not parts:
        raise ArmfulError(f"{table.name}: there are no rounds. Add a row for each.")
    losses, feedbacks, devices, keys = map(np.concatenate, zip(*parts, strict=True))
    names, aligned = [list(column.codes) for column in columns], None
    ranges = to_ranges(np.bincount(devices))
    if len(ranges) > 1:
        order = np.argsort(devices, kind="stable")
        losses, feedbacks = losses[order], feedbacks[order]
        if steps and steps.kind != "text":
            aligned = align_steps(ranges, keys[order].__getitem__)
    return {
        name: StagedTrace(
            feedbacks[rows],
            names,
            np.ascontiguousarray(losses[rows]),
            fleet.groups.get(index, ""),
            next(aligned) if aligned else None,
        )
        for index, (name, rows) in enumerate(zip(fleet.devices or [NO_DEVICE], ranges, strict=True))
    }


def describe_unbinned_feedbacks(trace: StagedTrace, problem: StagedProblem) -> Iterator[str]:
    """Yield a note for each binned column that holds text, such as a malformed number."""
    for source, names in zip((START, *problem.actions), trace.names, strict=True):
        if edges := problem.bins.get(source):
            expected = {"", *map(format_bin_name, range(len(edges) + 1))}
            if texts := [name for name in names if name not in expected]:
                shown = format_names(texts)
                yield f"{source!r} has bins, but these feedbacks are not numbers: {shown}."


def _match_column(table: Table, name: str) -> str | None:
    """Return the column `name`, matched without regard to case if that is unambiguous."""
    name = normalize_name(name)
    matches = [column for column in table.columns if column.casefold() == name.casefold()]
    return name if name in matches else matches[0] if len(matches) == 1 else None


def _require_column(table: Table, name: str) -> str:
    if column := _match_column(table, name):
        return column
    raise ArmfulError(
        f"{table.name}: there is no column {name!r}. A staged trace has ACTION.feedback and "
        f"ACTION.loss for each of the app's actions. {format_suggestion(name, table.columns)}"
    )


class _FeedbackColumn:
    def __init__(self, column: str | None, source: str, edges: Sequence[float]) -> None:
        self._column, self._source, self._edges = column, source, edges
        self.codes: dict[str, int] = {} if column else {"": 0}

    def read(self, batch: Batch) -> Codes:
        codes = np.zeros(len(batch), np.uint8)
        if self._column is None:
            return codes
        numbers = batch.parse_numbers_or_nan([self._column])[:, 0]
        numeric = np.isfinite(numbers)
        if len(rows := np.flatnonzero(numeric)):
            numbers = numbers[rows]
            categories = np.searchsorted(self._edges, numbers, "right") if self._edges else numbers
            _, first_rows, inverse = np.unique(categories, return_index=True, return_inverse=True)
            codes[rows] = self._encode_values(
                batch, numbers[first_rows].tolist(), rows[first_rows]
            )[inverse]
        if len(rows := np.flatnonzero(~numeric)):
            categories, texts = cells.encode_texts(batch.filter_rows(~numeric).cells[self._column])
            first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(categories), prepend=-1))
            codes[rows] = self._encode_values(batch, texts, rows[first_rows])[categories]
        return codes

    def _encode_values(
        self, batch: Batch, values: Sequence[str | float], rows: NDArray[Any]
    ) -> Codes:
        """Return the codes of the distinct `values`, whose first occurrences are at `rows`."""
        codes = np.empty(len(values), np.uint8)
        for index in rows.argsort().tolist():
            try:
                name = normalize_feedback(values[index], self._edges)
            except ValueError as error:
                raise batch.build_error(rows[index], str(self._column), f"{error}.") from None
            if (code := self.codes.setdefault(name, len(self.codes))) >= MAX_FEEDBACKS:
                raise batch.build_error(
                    rows[index], str(self._column), format_feedback_limit_error(self._source)
                )
            codes[index] = code
        return codes
