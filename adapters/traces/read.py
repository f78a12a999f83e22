"""Reading a trace from a file, an array or a data frame."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from armful.adapters.common.options import format_option
from armful.adapters.common.terminal import format_count
from armful.adapters.policies import find_loss
from armful.adapters.traces.arrays import read_array, read_npy
from armful.adapters.traces.files import TraceFile, open_file
from armful.adapters.traces.recording import (
    ReadOptions,
    Recording,
    build_empty_error,
    format_names,
    get_only_trace,
    normalize_name,
)
from armful.adapters.traces.scale import Scale
from armful.adapters.traces.trace import Trace
from armful.engine.core.losses import BUILTIN_LOSSES
from armful.engine.protocol.errors import ArmfulError
from armful.engine.protocol.messages import MAX_CONTEXTS

if TYPE_CHECKING:
    from armful.adapters.traces.batch import Batch

COLUMN_ARGUMENTS = tuple(
    f"{role}_column"
    for role in ("device", "context", "group", "step", "arm", "loss", "prediction", "label")
)


def read_trace(source: Any, **options: Any) -> Trace:
    """Return the trace of the only device in `source`. `options` are `read_recording`'s."""
    recording = read_recording(source, **options)
    return get_only_trace(recording.name, recording.traces)


def read_recording(
    source: Any,
    *,
    loss_range: tuple[float, float] = (0.0, 1.0),
    rewards: bool | None = None,
    arms: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    device: str | None = None,
    loss: str | None = None,
    sheet: str | None = None,
    expects_labels: bool = False,
    **columns: str | None,
) -> Recording:
    """Return every device's trace in `source`: a path, "-", an array or a data frame.

    `rewards` says whether higher is better; if None, a table that suggests so is rejected. `arms`
    selects and orders the arms, or names an array's columns, and `ignore` excludes columns; both
    take globs. `device` keeps one device's rows. With `loss`, the name of a loss function, the
    values are predictions. `sheet` selects a workbook's sheet. With `expects_labels`, a label
    column is doubtful even if `arms` omits it. `columns` are COLUMN_ARGUMENTS.
    """
    if unknown := set(columns) - set(COLUMN_ARGUMENTS):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    named_columns = {
        argument.removesuffix("_column"): normalize_name(str(name))
        for argument, name in columns.items()
        if name is not None
    }
    if len(set(named_columns.values())) < len(named_columns):
        raise ArmfulError(f"A column has one role, but the options give these: {named_columns}.")
    if loss is None and {"label", "prediction"} & set(named_columns):
        raise ArmfulError(
            f"Predictions and labels need a loss function. Add {format_option('loss', 'zero_one')}"
            f" (or {', '.join(list(BUILTIN_LOSSES)[1:])})."
        )
    if loss is not None and rewards:
        raise ArmfulError(f"A loss function gives losses. Remove {format_option('rewards', True)}.")
    options = ReadOptions(
        Scale(*loss_range, rewards),
        None if arms is None else list(map(normalize_name, arms)),
        list(map(normalize_name, ignore)),
        device and normalize_name(device),
        named_columns,
        None if loss is None else find_loss(loss),
        expects_labels,
    )
    if isinstance(source, np.ndarray | list | tuple):
        return _add_summary(read_array(source, options), options.scale)
    if not isinstance(source, str | os.PathLike | TraceFile):
        return _read_table(source, options, loss, sheet)
    with open_file(source) as file:
        if file.format == "npy":
            return _add_summary(read_npy(file, options), options.scale)
        return _read_table(file, options, loss, sheet)


def _read_table(
    source: Any, options: ReadOptions, loss: str | None, sheet: str | None
) -> Recording:
    # These import Arrow, which reading an array does not need.
    from armful.adapters.traces.batch import NAMELESS_INDEX
    from armful.adapters.traces.fleet import FleetEncoder, select_rows
    from armful.adapters.traces.layout import infer_layout
    from armful.adapters.traces.long import read_long
    from armful.adapters.traces.table import open_table
    from armful.adapters.traces.wide import read_wide

    with open_table(source, list(options.columns.values()), sheet) as table:
        if (first_batch := next(table.batches, None)) is None:
            raise build_empty_error(table.name)
        layout = infer_layout(table, first_batch, options)
        columns, notes = layout.columns, list[str]()
        batches: Iterator[Batch] = chain([first_batch], table.batches)
        if "device" in columns and options.device is not None:
            batches = select_rows(batches, columns["device"], [options.device], {})
        fleet = FleetEncoder(columns, "device" in options.columns)
        if "arm" in columns:
            traces = read_long(table.name, batches, layout, fleet, options.arms, notes)
        else:
            traces = read_wide(batches, layout, fleet)
            if skipped := [name for name in layout.other_columns if name != NAMELESS_INDEX]:
                notes.append(f"Not taken as arms: {format_names(skipped)}.")
    if fleet.has_excess_contexts:
        notes.append(f"Contexts after the first {MAX_CONTEXTS} count as no context.")
    values = repr(layout.value_columns[0]) if "arm" in columns else ""
    if loss:
        values = f"{loss} loss of {values or 'the predictions'} against {columns['label']!r}"
    return _add_summary(Recording(table.name, traces, notes), layout.scale, values, **columns)


def _add_summary(recording: Recording, scale: Scale, values: str = "", **columns: str) -> Recording:
    """Insert a first note that says what was read. `columns` are the column names by role."""
    traces = list(recording.traces.values())
    counts = {
        "device": len(traces),
        "group": len({trace.group for trace in traces} - {""}),
        "context": len(traces[0].context_names) - 1,
        "step": recording.steps,
    }
    parts = [f"{format_count(len(recording.arms), 'arm')} ({format_names(recording.arms)})"] + [
        format_count(count, role) + (f" (column {columns[role]!r})" if role in columns else "")
        for role, count in counts.items()
        if count or role == "context"
    ]
    direction = "rewards, higher is better" if scale.rewards else "lower is better"
    recording.notes.insert(0, f"Read {', '.join(parts)}; {values}{values and ': '}{direction}.")
    return recording
