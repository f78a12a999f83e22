"""The serve rule: how a device chooses among its hosted arms, and updates their scores.

The client runs these functions in Python and replay compiles them, so the two agree exactly.
Use only what Numba can compile, and import only the standard library.
"""

from collections.abc import MutableSequence, Sequence
from math import exp, inf

SHADOW = inf
"""The score of an arm that is hosted and scored, and never served."""


def hash_offset(seed: int, offset: int) -> int:
    """Return a 32-bit hash of two 32-bit numbers: MurmurHash3's finalizer on a Weyl sequence."""
    x = (seed + (offset + 1) * 0x9E3779B9) & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return x ^ (x >> 16)


def initialize_scores(
    scores: MutableSequence[float], previous_scores: Sequence[float], carry: bool
) -> None:
    """Turn a new decision's `scores` into the device's scores, in place.

    `previous_scores` has the device's score for each slot's arm under the previous decision, or
    NaN if the arm was not hosted. `carry` keeps those, except for an arm that is or was in shadow.
    """
    if carry:
        for slot in range(len(scores)):
            if scores[slot] < inf and previous_scores[slot] < inf:
                scores[slot] = previous_scores[slot]


def choose_slot(scores: Sequence[float], rate: float, seed: int, offset: int) -> int:
    """Return the slot to serve, with probability proportional to exp(-rate * score).

    An infinite `rate`, null on the wire, selects the first slot with the lowest score.
    """
    best_slot = slot = 0
    lowest_score = inf
    for score in scores:
        if score < lowest_score:
            best_slot, lowest_score = slot, score
        slot += 1  # noqa: SIM113 (interpreted, `enumerate` or `range` would double the time)
    if rate == inf:
        return best_slot
    total_weight = 0.0
    for score in scores:
        if score < inf:
            total_weight += exp(rate * (lowest_score - score))
    remaining_weight = total_weight * hash_offset(seed, offset) / 4294967296.0
    for slot in range(len(scores)):
        if scores[slot] < inf:
            remaining_weight -= exp(rate * (lowest_score - scores[slot]))
            if remaining_weight < 0.0:
                return slot
    return best_slot


def update_scores(scores: MutableSequence[float], losses: Sequence[float], decay: float) -> None:
    """Add one step's scaled `losses` to `scores`, in place.

    `losses` has an entry for each arm that is hosted when the label arrives. A label that lacks
    any hosted arm must not be applied.
    """
    slot = 0
    for score in scores:
        if score < inf:
            scores[slot] = decay * score + losses[slot]
        slot += 1  # noqa: SIM113
