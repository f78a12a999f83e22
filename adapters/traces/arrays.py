"""Reading an array, in memory or in a .npy file: a row for each step, a column for each arm."""

from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armful.adapters.traces.files import TraceFile
from armful.adapters.traces.recording import (
    NO_DEVICE,
    ReadOptions,
    Recording,
    build_empty_error,
    check_arm_count,
    expand_patterns,
)
from armful.adapters.traces.scale import Scale
from armful.adapters.traces.spill import MEMORY_BYTES, Spill
from armful.adapters.traces.trace import Trace
from armful.engine.core.arrays import Floats
from armful.engine.protocol.errors import ArmfulError


@dataclass(frozen=True)
class _ArrayRows:
    """Scales rows on access, so that a large array is never copied."""

    origin: NDArray[Any] | Path
    steps: int
    columns: slice | list[int]
    scale: Scale

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, steps: slice, /) -> Floats:
        return self.scale.to_losses(self.get_values(steps))

    def get_values(self, steps: slice) -> Floats:
        return np.ascontiguousarray(_load_array(self.origin)[steps, self.columns], np.float64)


def _load_array(origin: NDArray[Any] | Path) -> NDArray[Any]:
    # Mapped per call, since mapped pages count as memory in use.
    return np.load(origin, mmap_mode="r") if isinstance(origin, Path) else origin


def read_array(values: Any, options: ReadOptions) -> Recording:
    try:
        masked = np.ma.isMaskedArray(values)
        array = values.astype(np.float64).filled(np.nan) if masked else np.asarray(values)
    except ValueError:
        raise ArmfulError("array: the rows differ in length. Give each a loss per arm.") from None
    return _read_rows("array", array, options, is_persistent=True)


def read_npy(file: TraceFile, options: ReadOptions) -> Recording:
    try:
        _load_array(file.path)
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise ArmfulError(
            f"{file.name}: not a whole array of numbers ({error}). Save it again with numpy.save."
        ) from None
    return _read_rows(file.name, file.path.absolute(), options, is_persistent=not file.is_temporary)


def _read_rows(
    source: str, origin: NDArray[Any] | Path, options: ReadOptions, is_persistent: bool
) -> Recording:
    shape, dtype = _load_array(origin).shape, _load_array(origin).dtype
    if len(shape) != 2 or not shape[1] or dtype.kind not in "biuf":
        raise ArmfulError(
            f"{source}: a trace is a steps × arms array of numbers, and this has shape {shape} "
            f"and type {dtype}."
        )
    if options.columns or options.loss_function:
        raise ArmfulError(f"{source}: an array has no named columns. Use a table or a data frame.")
    if not shape[0]:
        raise build_empty_error(source)
    check_arm_count(source, shape[1])
    arms, columns = _name_columns(source, shape[1], options)
    rows, copy = _ArrayRows(origin, shape[0], columns, options.scale), Spill(len(arms))
    is_read_in_place = is_persistent and len(rows) * len(arms) * 8 > MEMORY_BYTES
    for start in range(0, len(rows), copy.block_row_count):
        values = rows.get_values(slice(start, start + copy.block_row_count))
        options.scale.check_range(values, source, range(start, len(rows)), arms)
        if not is_read_in_place:
            copy.append(options.scale.to_losses(values))
    losses = rows if is_read_in_place else copy.get_rows(0, len(copy))
    return Recording(source, {NO_DEVICE: Trace(arms, losses)})


def _name_columns(
    source: str, width: int, options: ReadOptions
) -> tuple[tuple[str, ...], slice | list[int]]:
    """Return the arms and their columns. Arms are column numbers, unless `options` names each."""
    numbers = [str(column) for column in range(width)]
    ignored = set(expand_patterns(source, "column", options.ignore, numbers))
    kept = [number for number in numbers if number not in ignored]
    arms = tuple(options.arms or kept)
    if arms and set(arms) <= set(kept):
        kept = list(arms)
    elif not arms or len(arms) != len(kept):
        raise ArmfulError(
            f"{source}: {len(arms)} arms are named, and the array has {len(kept)} columns. Name "
            "one arm for each column, in order."
        )
    return arms, slice(None) if kept == numbers else list(map(int, kept))
