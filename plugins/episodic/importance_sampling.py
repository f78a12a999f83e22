"""Functions for the policies that sample an arm and divide its loss by its probability."""

from math import isnan

import numpy as np
from numpy.random import Generator

from armful import ArmChange, Floats, Observation


def sample_arm(weights: Floats, rng: Generator) -> tuple[int, float]:
    """Return an arm drawn in proportion to `weights`, and its probability.

    This is several times as fast as `rng.choice`.
    """
    cumulative = np.add.accumulate(weights)
    total = cumulative.item(-1)
    arm = int(cumulative.searchsorted(rng.random() * total, "right"))
    return arm, weights.item(arm) / total


def get_losses_before(observation: Observation, offset: int) -> Floats:
    """Return the rows of `observation.losses` that precede `offset` in their lease."""
    offsets = observation.offsets
    if not len(offsets) or offsets.item(-1) < offset:
        return observation.losses
    return observation.losses[: offsets.searchsorted(offset)]


def sum_scored_losses(losses: Floats) -> float:
    """Return the sum of `losses`, without the NaN of steps that were not scored."""
    # NumPy's fixed cost exceeds that of adding a short lease in Python.
    total = sum(losses.ravel().tolist(), 0.0) if losses.size < 32 else float(losses.sum())
    return float(np.nansum(losses)) if isnan(total) else total


def reindex_losses(change: ArmChange, losses: Floats) -> Floats:
    """Reindex cumulative `losses`. A new arm gets the lowest of them, so that it is sampled."""
    retained = [losses[old_index] for old_index in change.previous if old_index is not None]
    return change.carry(losses, min(retained, default=0.0))
