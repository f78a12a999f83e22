"""How the steps of one lease enter the estimate of savings."""

from enum import IntEnum
from math import isqrt

from msgspec import Struct

from armful.engine.metrics.buckets import (
    DEFAULT_SERIES,
    PAIRED_SERIES,
    SAVINGS_REPLICATE_COUNT,
    UNMEASURED_SERIES,
    UNPAIRED_SERIES,
)


class Sampling(IntEnum):
    DIRECT = 0
    """The decision has the default arm scored, so labels compare it with the served arm."""
    HOLDOUT = 1
    """The decision omitted the default arm, and a random draw had it scored nevertheless."""
    CONTROL = 2
    """The decision omitted the default arm, and the draw left it unchanged."""
    UNMEASURED = 3
    """The decision omitted the default arm and was not subject to the draw, as under a pin."""


class Stratum(Struct, frozen=True, array_like=True, cache_hash=True, gc=False):
    """Stored with each lease of a device that has a default arm. Append new fields only."""

    default_arm: str
    sampling: Sampling
    start: int
    """The device's step count when the lease began."""
    replicate_seed: int
    """Depends on the device and, under HOLDOUT, on the window."""
    reference_arm: str | None = None
    """Under HOLDOUT and CONTROL, an arm that is scored whatever the draw, if there is one."""
    weight: float = 0.0
    """Under HOLDOUT, the odds against the draw: how many CONTROL steps one step represents."""

    @property
    def holdout_series(self) -> str:
        """The series that this lease shares with the other outcome of the draw."""
        return UNPAIRED_SERIES if self.reference_arm is None else PAIRED_SERIES

    @property
    def series(self) -> str:
        """The series in which this lease's picks are counted."""
        if self.sampling is Sampling.CONTROL:
            return self.holdout_series
        return UNMEASURED_SERIES if self.sampling is Sampling.UNMEASURED else DEFAULT_SERIES

    def get_replicate(self, offset: int) -> int:
        """Return the replicate of the step at `offset`.

        A holdout window is one cluster. Other clusters span about 4 * sqrt(step) steps, as in the
        method of batch means, so that longer runs allow for longer correlations.
        """
        cluster = 0 if self.sampling is Sampling.HOLDOUT else isqrt(self.start + offset) // 2
        return (self.replicate_seed + cluster) % SAVINGS_REPLICATE_COUNT
