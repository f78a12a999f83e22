"""Which steps of a device have a label, as a pure function of the seed and the step."""

import numpy as np
from msgspec import Struct

from armful.adapters.simulation.compilation import compile_loop
from armful.engine.core.arrays import Ints
from armful.engine.protocol.serve_rule import hash_offset

_HASH_RANGE = 2**32


class LabelSampling(Struct, frozen=True):
    """A step is labelled with probability `rate`, and its label arrives `delay` steps later."""

    seed: int = 0
    rate: float = 1.0
    delay: int = 0

    def get_labelled_offsets(self, start: int, step_count: int) -> Ints:
        """Return the offsets of the labelled steps among `step_count` steps from `start`."""
        if self.rate >= 1:
            return np.arange(step_count)
        offsets = np.empty(step_count, np.int64)
        return offsets[: _find_labelled_offsets(self.seed, self.rate, start, offsets)].copy()

    def count_steps_until_labels(self, start: int, max_steps: int, label_count: int) -> int:
        """Return how many steps from `start` it takes for `label_count` labels to arrive.

        The result is at most `max_steps`.
        """
        arguments = (self.seed, self.rate, start - self.delay, max_steps, label_count)
        return _count_steps_until_labels(*arguments)


@compile_loop
def _is_labelled(seed: int, rate: float, step: int) -> bool:
    return step >= 0 and hash_offset(seed, step) < rate * _HASH_RANGE


@compile_loop
def _find_labelled_offsets(seed: int, rate: float, start: int, offsets: Ints) -> int:
    """Write the labelled offsets below `len(offsets)` to `offsets`, and return their number."""
    count = 0
    for offset in range(len(offsets)):
        offsets[count] = offset
        count += _is_labelled(seed, rate, start + offset)
    return count


@compile_loop
def _count_steps_until_labels(
    seed: int, rate: float, first_step: int, max_steps: int, label_count: int
) -> int:
    for offset in range(max_steps):
        label_count -= _is_labelled(seed, rate, first_step + offset)
        if label_count == 0:
            return offset + 1
    return max_steps
