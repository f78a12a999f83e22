"""A staged policy's input."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec import Struct

from armful.engine.core.arrays import Floats, Ints
from armful.engine.core.stored_names import stored_as
from armful.engine.protocol.staged_messages import Path
from armful.engine.staged.plan import Plan


@stored_as("armful.engine.staged.observation:Tally")
class TransitionCount(Struct, frozen=True, gc=False):
    """In `count` rounds, `action` ran after `ran` and `feedback`, and its feedback was `gave`."""

    ran: Path
    feedback: str
    action: str
    gave: str
    count: int
    loss: float
    """The action's scaled losses in those rounds, summed."""


@stored_as("armful.engine.staged.observation:StagedObservation")
class StagedObservation(Struct, frozen=True):
    """Labelled rounds from one lease. Most policies need only `tallies()`.

    The arrays have a row per round and a column per stage, with -1 or NaN after the round's end.
    """

    decision: Plan
    start: int
    """The device's round count when the lease began."""
    offsets: Ints
    """Ascending, one per row. They exceed `steps` if the next decision was late."""
    actions: Ints
    """Indices into `action_names`."""
    feedbacks: Ints
    """Indices into `feedback_names`. An extra first column holds the start."""
    losses: Floats
    """Scaled to 0..1."""
    action_names: tuple[str, ...]
    feedback_names: tuple[str, ...]
    """Only those in these rounds, sorted. Their indices differ from one observation to the next."""
    final: bool
    """The lease has ended. Further rounds may follow, also final, and with no note."""

    def tallies(self) -> list[TransitionCount]:
        """Return the count and the summed loss of each distinct transition."""
        ran = self.actions >= 0
        base, names = len(self.action_names) + 1, self.feedback_names
        # A path is a number with a digit per action, so one sort groups all the stages.
        paths = (self.actions + 1) @ _get_digit_weights(base, ran.shape[1])
        keys = (paths * len(names) + self.feedbacks[:, :-1]) * len(names) + self.feedbacks[:, 1:]
        distinct, groups = np.unique(keys[ran], return_inverse=True)
        numbers, pairs = np.divmod(distinct, len(names) ** 2)
        feedbacks, gave = np.divmod(pairs, len(names))
        decoded_paths = {
            number: _decode_path(number, self.action_names) for number in set(numbers.tolist())
        }
        columns = (
            numbers,
            feedbacks,
            gave,
            np.bincount(groups),
            np.bincount(groups, self.losses[ran]),
        )
        return [
            TransitionCount(
                decoded_paths[path_code][0],
                names[feedback],
                decoded_paths[path_code][1],
                names[next_feedback],
                count,
                loss,
            )
            for path_code, feedback, next_feedback, count, loss in zip(
                *(c.tolist() for c in columns), strict=True
            )
        ]


def renumber_feedbacks(feedbacks: Ints, names: Sequence[str]) -> tuple[Ints, tuple[str, ...]]:
    """Return `feedbacks`, which index `names`, as indices into the sorted names that occur."""
    present = np.flatnonzero(np.bincount(feedbacks.ravel() + 1)[1:]).tolist()
    present.sort(key=names.__getitem__)
    numbers = np.full(len(names) + 1, -1)
    numbers[present] = np.arange(len(present))
    return numbers[feedbacks], tuple(names[index] for index in present)


@lru_cache(maxsize=64)
def _get_digit_weights(base: int, stages: int) -> Ints:
    return np.triu(np.tile(base ** np.arange(stages)[:, None], stages))


@lru_cache(maxsize=1 << 14)
def _decode_path(number: int, actions: tuple[str, ...]) -> tuple[Path, str]:
    path = []
    while number:
        number, digit = divmod(number, len(actions) + 1)
        path.append(actions[digit - 1])
    return tuple(path[:-1]), path[-1]
