"""One device's trace, as replay reads it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from armful.engine.core.arrays import Floats, Ints

BLOCK_CELLS = 1 << 20


class Rows(Protocol):
    """Validated losses, scaled to 0..1, with a row per step: an array, or a view of a file."""

    def __len__(self) -> int: ...

    def __getitem__(self, steps: slice, /) -> Floats: ...


@dataclass(frozen=True)
class Trace:
    arms: tuple[str, ...]
    losses: Rows
    contexts: NDArray[np.integer[Any]] | None = None
    """Each step's index into `context_names`. None if no step has a context."""
    context_names: tuple[str, ...] = ("",)
    """The same for all devices of a recording. Index 0 is "", which means no context."""
    group: str = ""
    start_step: int = 0
    """The fleet step of the first row. Equal fleet steps are simultaneous across devices."""
    fleet_steps: NDArray[np.integer[Any]] | None = None
    """Each row's fleet step, strictly increasing. None if they count up from `start_step`."""

    def __len__(self) -> int:
        return len(self.losses)

    @property
    def block_steps(self) -> int:
        """How many steps to hold in memory at once."""
        return max(1, BLOCK_CELLS // len(self.arms))

    def get_contexts(self, start: int, stop: int) -> Ints:
        """Return the context index of each row from `start` to `stop`, exclusive."""
        if self.contexts is None:
            return np.zeros(min(stop, len(self)) - start, np.int64)
        return self.contexts[start:stop].astype(np.int64)

    def get_fleet_steps(self, start: int, stop: int) -> Ints:
        """Return the fleet step of each row from `start` to `stop`, exclusive."""
        if self.fleet_steps is None:
            return np.arange(start, min(stop, len(self))) + self.start_step
        return self.fleet_steps[start:stop].astype(np.int64)

    def iter_blocks(self) -> Iterator[Floats]:
        for start in range(0, len(self), self.block_steps):
            yield self.losses[start : start + self.block_steps]

    @cached_property
    def totals(self) -> Floats:
        """Each arm's total loss."""
        totals = np.zeros(len(self.arms))
        for block in self.iter_blocks():
            totals += np.einsum("ij->j", block)  # several times faster than sum on narrow rows
        return totals
