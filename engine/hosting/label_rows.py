"""The layout of a hosting lease's rows.

A label row is: context index, served slot, then a loss for each arm of the lease's decision.
A full feedback row is: context index, then a loss for each arm of the problem.
"""

from collections.abc import Sequence

import numpy as np

from armful.engine.hosting.decision import Decision, Observation
from armful.engine.sessions.lease import Lease, unpack_rows

_LABEL_PREFIX_WIDTH = 2


def build_observation(
    lease: Lease[Decision], arm_count: int, context_names: tuple[str, ...], is_final: bool
) -> Observation:
    """Return the unobserved rows of `lease`, for a problem with `arm_count` arms."""
    offsets, labels = lease.get_labels(_LABEL_PREFIX_WIDTH + len(lease.decision.arms))
    feedback_offsets, feedback = lease.get_feedback(1 + arm_count)
    return Observation(
        lease.decision,
        lease.start,
        offsets,
        labels[:, _LABEL_PREFIX_WIDTH:].copy(),
        feedback_offsets,
        feedback[:, 1:].copy(),
        is_final,
        context_names,
        labels[:, 0].astype(np.int64),
        feedback[:, 0].astype(np.int64),
        labels[:, 1].astype(np.int64),
    )


def replace_lease_arms(
    lease: Lease[Decision], arms: Sequence[int], previous_slots: Sequence[int | None]
) -> None:
    """Reduce the decision of `lease` to `arms`, and rearrange its label rows to match.

    `previous_slots` has each arm's slot in the present decision, or None for an added arm.
    """
    if lease.label_rows and arms:
        first_loss = 1 + _LABEL_PREFIX_WIDTH
        old = unpack_rows(lease.label_rows, _LABEL_PREFIX_WIDTH + len(lease.decision.arms))
        new = np.full((len(old), first_loss + len(arms)), np.nan, "<f8")
        new[:, :2], new[:, 2] = old[:, :2], -1
        for slot, previous_slot in enumerate(previous_slots):
            if previous_slot is not None:
                new[:, first_loss + slot] = old[:, first_loss + previous_slot]
                new[old[:, 2] == previous_slot, 2] = slot
        lease.label_rows = bytearray(new.tobytes())
    elif not arms:
        lease.label_rows.clear()
    lease.decision = Decision(tuple(arms), lease.steps)
