"""Reading a long table: a row for each step and arm, in any order.

The rows are spilled as records, and then scattered into a matrix. Only the distinct steps are
held in memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armful.adapters.common.options import format_option
from armful.adapters.traces.batch import Batch
from armful.adapters.traces.fleet import (
    CategoryEncoder,
    FleetEncoder,
    StepEncoder,
    merge_distinct,
    select_rows,
)
from armful.adapters.traces.layout import Layout
from armful.adapters.traces.recording import check_arm_count, expand_patterns, format_names
from armful.adapters.traces.roles import find_columns, has_role
from armful.adapters.traces.scale import build_cell_error
from armful.adapters.traces.spill import Spill
from armful.adapters.traces.table_validation import build_served_only_error, reject_unnamed_fleet
from armful.adapters.traces.trace import Trace
from armful.engine.core.arrays import Floats, Ints
from armful.engine.protocol.errors import ArmfulError

_DEVICE, _STEP, _ARM, _LOSS, _ROW, _CONTEXT = range(6)
# A scattered write may touch a page of memory for each cell.
_SCATTER_CELL_COUNT = 1 << 15


def read_long(
    source: str,
    batches: Iterable[Batch],
    layout: Layout,
    fleet: FleetEncoder,
    arm_patterns: Sequence[str] | None,
    notes: list[str],
) -> dict[str, Trace]:
    """Return the traces by device, and append to `notes` what was left out or assumed."""
    arm_column, steps = layout.columns["arm"], StepEncoder(layout.columns["step"])
    arm_codes, records, all_arms = CategoryEncoder(), Spill(6), dict[str, None]()
    for batch in (
        select_rows(batches, arm_column, arm_patterns, all_arms) if arm_patterns else batches
    ):
        if "device" not in layout.columns:
            reject_unnamed_fleet(batch, None, find_columns(layout.other_columns, "fleet_key"))
        fields = (
            fleet.encode_devices(batch),
            steps.encode(batch),
            arm_codes.encode(batch, arm_column),
        )
        losses, contexts = layout.read_losses(batch), fleet.encode_contexts(batch)
        records.append(np.column_stack([*fields, losses, batch.rows, contexts]))
        check_arm_count(source, len(arm_codes))
    arms = expand_patterns(source, "arm", arm_patterns or ["*"], arm_codes)
    if skipped := [name for name in all_arms if name not in arm_codes]:
        notes.append(f"Not taken as arms: {format_names(skipped)}.")
    if steps.kind in ("date", "text"):
        notes.append(f"Column {steps.column!r} is text, so steps are taken in the file's order.")
    matrix = _LossMatrix(source, layout, records, arms, arm_codes, len(fleet.devices) > 1)
    step_counts = (
        np.bincount(matrix.keys.real.astype(np.int64))
        if matrix.is_fleet
        else np.array([len(matrix.keys)])
    )
    is_clock = steps.kind != "text" and not has_role(steps.column, "id", "index")
    get_keys = matrix.keys.imag.__getitem__ if is_clock and matrix.is_fleet else None
    sorted_losses, step_contexts = matrix.scatter_records()
    return fleet.build_traces(arms, sorted_losses, step_counts, step_contexts, get_keys)


class _LossMatrix:
    """Locates each record in a matrix with a row per device and step, and a column per arm."""

    def __init__(
        self,
        source: str,
        layout: Layout,
        records: Spill,
        arms: list[str],
        arm_codes: CategoryEncoder,
        is_fleet: bool,
    ) -> None:
        self._source, self._columns, self._records = source, layout.columns, records
        self._arms, self.is_fleet = arms, is_fleet
        self._arm_indices = np.argsort([arm_codes[arm] for arm in arms])
        self.keys = merge_distinct(map(self._get_keys, records.iterate_blocks()))

    def _get_keys(self, block: Floats) -> NDArray[Any]:
        # NumPy sorts complex numbers by their real part first, which makes them a fast pair.
        return block[:, _DEVICE] + 1j * block[:, _STEP] if self.is_fleet else block[:, _STEP].copy()

    def _locate_records(self) -> Iterator[tuple[Floats, Ints, Ints]]:
        for block in self._records.iterate_blocks(_SCATTER_CELL_COUNT):
            rows = np.searchsorted(self.keys, self._get_keys(block))
            yield block, rows, self._arm_indices[block[:, _ARM].astype(np.int64)]

    def scatter_records(self) -> tuple[Spill, NDArray[np.uint8]]:
        """Return the matrix of losses, and each row's context."""
        if len(self._records) < len(self.keys) * len(self._arms):
            raise self._build_missing_loss_error()
        # There are enough records, so unless two share a cell, every cell gets one.
        losses = Spill(len(self._arms)).fill(len(self.keys), np.nan)
        contexts = np.zeros(len(self.keys), np.uint8)
        for block, rows, arms in self._locate_records():
            np.maximum.at(contexts, rows, block[:, _CONTEXT].astype(np.uint8))
            is_repeat = np.ones(len(block), np.bool_)
            is_repeat[np.unique(rows * len(self._arms) + arms, return_index=True)[1]] = False
            is_repeat |= ~np.isnan(losses.exchange((rows, arms), block[:, _LOSS]))
            if is_repeat.any():
                index = is_repeat.argmax()
                raise build_cell_error(
                    self._source,
                    int(block[index, _ROW]),
                    self._columns["arm"],
                    f"arm {self._arms[arms[index]]!r} already has a loss at this value of "
                    f"{self._columns['step']!r}. Keep one row for each step and arm, or name the "
                    f"right columns with {format_option('step_column')} and "
                    f"{format_option('device_column')}.",
                )
        return losses, contexts

    def _build_missing_loss_error(self) -> ArmfulError:
        counts = np.zeros(len(self.keys), np.int64)
        for _, rows, _ in self._locate_records():
            np.add.at(counts, rows, 1)
        if (counts == 1).mean() > 0.8:
            return build_served_only_error(self._source)
        step = (counts < len(self._arms)).argmax()
        found = [
            (block[rows == step, _ROW], arms[rows == step])
            for block, rows, arms in self._locate_records()
        ]
        file_rows, present_arms = map(np.concatenate, zip(*found, strict=True))
        missing_arm = self._arms[np.setdiff1d(np.arange(len(self._arms)), present_arms)[0]]
        return build_cell_error(
            self._source,
            int(file_rows[0]),
            self._columns["step"],
            f"this step has no loss for arm {missing_arm!r}. Replay needs every arm's loss "
            "at every step: add the row, check the arm's spelling, or choose arms with "
            f"{format_option('arms')}.",
        )
