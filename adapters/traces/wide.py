"""Reading a wide table: a row for each step, and a column for each arm."""

from collections.abc import Iterable, Iterator

import numpy as np

from armful.adapters.traces.batch import Batch
from armful.adapters.traces.fleet import FleetEncoder, StepEncoder
from armful.adapters.traces.layout import Layout
from armful.adapters.traces.spill import Spill
from armful.adapters.traces.table_validation import reject_summary_row, reject_unnamed_fleet
from armful.adapters.traces.trace import Trace
from armful.engine.core.arrays import Ints

_SCATTER_ROW_COUNT = 1 << 14


def read_wide(batches: Iterator[Batch], layout: Layout, fleet: FleetEncoder) -> dict[str, Trace]:
    losses, keys = Spill(len(layout.value_columns)), Spill(1, memory_share=0.1)
    devices, contexts = Spill(1, np.int32, memory_share=0.1), Spill(1, np.uint8, memory_share=0.1)
    step_column, is_fleet = layout.columns.get("step"), "device" in layout.columns
    steps = StepEncoder(step_column) if step_column else None
    batch = first_batch = next(batches, None)
    while first_batch and batch:
        if (next_batch := next(batches, None)) is None:
            reject_summary_row(
                first_batch, batch, [*filter(None, [step_column]), *layout.other_columns]
            )
        if not is_fleet:
            reject_unnamed_fleet(batch, step_column, layout.other_columns)
        losses.append(layout.read_losses(batch))
        device_codes = fleet.encode_devices(batch)
        if steps:
            step_keys = steps.encode_in_order(batch, device_codes)
            if is_fleet:
                keys.append(step_keys[:, None])
        if is_fleet:
            devices.append(device_codes[:, None])
        if "context" in layout.columns:
            contexts.append(fleet.encode_contexts(batch)[:, None])
        batch = next_batch
    step_counts = np.array([len(losses)])
    if len(fleet.devices) > 1:
        step_counts = np.zeros(len(fleet.devices), np.int64)
        for block in devices.iterate_blocks():
            step_counts += np.bincount(block[:, 0], minlength=len(step_counts))
        losses, keys, contexts = _sort_by_device([losses, keys, contexts], devices, step_counts)
    get_keys = (lambda rows: keys[rows][:, 0]) if steps and steps.kind != "text" else None
    return fleet.build_traces(
        layout.value_columns, losses, step_counts, contexts[:][:, 0], get_keys
    )


def _sort_by_device(spills: Iterable[Spill], devices: Spill, step_counts: Ints) -> list[Spill]:
    """Return `spills` with their rows stably sorted by `devices`. An empty one stays empty."""
    pairs = [(spill, spill.create_like()) for spill in spills]
    next_rows = np.cumsum(step_counts) - step_counts
    block_size = min(pairs[0][0].block_row_count, _SCATTER_ROW_COUNT)
    for start in range(0, len(devices), block_size):
        block = devices[start : start + block_size][:, 0]
        order = np.argsort(block, kind="stable")
        present, starts, counts = np.unique(block[order], return_index=True, return_counts=True)
        rows = np.repeat(next_rows[present] - starts, counts) + np.arange(len(block))
        next_rows[present] += counts
        for source, target in pairs:
            if len(source):
                target.exchange(rows, source[start : start + block_size][order])
    return [target for _, target in pairs]
