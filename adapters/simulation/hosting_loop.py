"""A hosting device's inner loop, compiled from the serve rule that the client runs."""

from typing import Any

import numpy as np

from armful.adapters.simulation.compilation import compile_without_allocation
from armful.engine.core.arrays import Floats, Ints
from armful.engine.protocol.serve_rule import choose_slot, initialize_scores, update_scores

NO_LABEL = -1

# The columns of a serve table, which has a row per serve rule. Row 0 is the shared rule.
RATE, DECAY, CARRY, PREVIOUS_ROW, FIRST_SCORE = range(5)


@compile_without_allocation
def serve_lease(
    losses: Floats,
    contexts: Ints,
    first_row: int,
    labelled_offsets: Ints,
    observes_hosted: bool,
    columns: Ints,
    table: Any,
    previous_columns: Ints,
    previous_table: Floats,
    context_rows: Ints,
    seed: int,
    start: int,
    queued_keys: Ints,
    queued_losses: Floats,
    label: Any,
    served: Ints,
    revealed: Floats,
    label_contexts: Ints,
    label_slots: Ints,
) -> float:
    """Serve the rows of `losses` and `contexts` from `first_row` on, with the arms `columns`.

    `table` is the lease's serve table, whose scores are updated in place, and `context_rows` maps
    each context to its row. `queued_keys` (a context, then columns) and `queued_losses` are a ring
    buffer of the labels in transit, with one row per step of delay, indexed by the device's step
    count, which begins at `start`. `label` is scratch space for one value per slot.

    Fill `served` with each step's column, and the last three arrays with the losses, the context
    and the served slot at each of `labelled_offsets`. Return the total loss. The caller allocates
    the arrays, because Numba takes microseconds to return one.
    """
    slot_count, label_count, delay = len(columns), len(labelled_offsets), len(queued_keys)
    label = label[:slot_count]
    for rule in table:
        _gather_values(
            label, columns, previous_columns, previous_table[int(rule[PREVIOUS_ROW]), FIRST_SCORE:]
        )
        initialize_scores(rule[FIRST_SCORE:], label, rule[CARRY] != 0)

    total_loss, index, position = 0.0, 0, start % max(1, delay)
    for offset in range(len(served)):
        row = first_row + offset
        context = contexts[row] if len(contexts) else 0
        rule_row = context_rows[context]
        scores = table[rule_row, FIRST_SCORE:]
        served_slot = choose_slot(scores, table[rule_row, RATE], seed, offset)
        served[offset] = columns[served_slot]
        total_loss += losses[row, columns[served_slot]]

        if delay and queued_keys[position, 0] != NO_LABEL:
            _gather_values(label, columns, queued_keys[position, 1:], queued_losses[position])
            queued_row = context_rows[queued_keys[position, 0]]
            _apply_label(table[queued_row, FIRST_SCORE:], label, table[queued_row, DECAY])
            queued_keys[position, 0] = NO_LABEL
        if index < label_count and labelled_offsets[index] == offset:
            for slot in range(slot_count):
                is_scored = observes_hosted or slot == served_slot
                label[slot] = losses[row, columns[slot]] if is_scored else np.nan
                revealed[index, slot] = label[slot]
            label_contexts[index], label_slots[index] = context, served_slot
            index += 1
            if delay:
                queued_keys[position, 0] = context
                for slot in range(queued_losses.shape[1]):
                    queued_keys[position, 1 + slot] = columns[slot] if slot < slot_count else -1
                    queued_losses[position, slot] = label[slot] if slot < slot_count else np.nan
            else:
                _apply_label(scores, label, table[rule_row, DECAY])
        position = position + 1 if position + 1 < delay else 0
    return total_loss


@compile_without_allocation
def _apply_label(scores: Any, label: Any, decay: float) -> None:
    """Update `scores`, unless `label` lacks a hosted arm, whose loss is then NaN."""
    for loss in label:
        if loss != loss:
            return
    update_scores(scores, label, decay)


@compile_without_allocation
def _gather_values(result: Floats, columns: Ints, known_columns: Ints, values: Floats) -> None:
    """Set `result` to the value of each of `columns`, or NaN if it is not in `known_columns`."""
    for slot in range(len(columns)):
        result[slot] = np.nan
        for known_slot in range(len(known_columns)):
            if known_columns[known_slot] == columns[slot]:
                result[slot] = values[known_slot]
                break
