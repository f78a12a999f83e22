"""The mapping between the arm indices of two problems."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from armful.engine.core.arrays import Floats
from armful.engine.core.stored_names import stored_as


@stored_as("armful.engine.problem:ArmChange")
class ArmChange(Struct, frozen=True):
    """How the arms were re-indexed when a running policy's problem changed."""

    previous: Sequence[int | None]
    """For each current arm, its previous index, or None if it is new."""

    def carry(self, values: Floats, fill: float) -> Floats:
        """Re-index `values`, whose first axis is the previous arms. New arms get `fill`."""
        reindexed = np.full((len(self.previous), *values.shape[1:]), fill, values.dtype)
        for index, previous_index in enumerate(self.previous):
            if previous_index is not None:
                reindexed[index] = values[previous_index]
        return reindexed

    def renumber(self, previous_index: int, /) -> int | None:
        """Return the current index of the arm at `previous_index`, or None if it was removed."""
        return self.previous.index(previous_index) if previous_index in self.previous else None
