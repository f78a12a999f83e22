"""The factor by which a device scales down its fleet statistics when it is unlike its peers.

Saturating weights bound a device's influence in the long run. But while the others have few labels,
one device with a very high label rate would still outweigh them all, and it may be faulty.
"""

from math import inf

from msgspec import Struct

from armful.engine.core.arrays import Floats
from armful.engine.core.stored_names import stored_as
from armful.plugins.auto import layout as at
from armful.plugins.auto.compilation import kernel

# A device's total weight is at most this many times the mean of the others'.
MAX_WEIGHT_RATIO = 1.2
# This allowance is divided by the squared number of peers, because a few are no reliable reference.
SMALL_FLEET_WEIGHT = 1000.0
# Beyond this many times the others' mean loss, the factor falls with the squared ratio.
MAX_LOSS_RATIO = 2.5
MIN_PEER_COUNT = 3


@stored_as("armful.auto:PeerLimits")
class PeerLimits(Struct, frozen=True):
    """The total weight and the mean loss up to which a device's statistics count in full."""

    weight: float = inf
    loss: float = inf


NO_LIMITS = PeerLimits()


@kernel
def compute_factor(shared_arms: Floats, max_weight: float, max_loss: float) -> float:
    """Return the factor, from 0 to 1, for a device whose own statistics are `shared_arms`."""
    weight, loss = _get_weight_and_loss(shared_arms)
    factor = max_weight / weight if weight > max_weight else 1.0
    return factor * ((max_loss / loss) * (max_loss / loss)) if loss > max_loss else factor


@kernel
def compute_peer_limits(fleet_arms: Floats, peer_count: float) -> tuple[float, float]:
    """Return the `PeerLimits` fields for `fleet_arms`, the sum over `peer_count` other devices."""
    if peer_count < MIN_PEER_COUNT:
        return inf, inf
    weight, loss = _get_weight_and_loss(fleet_arms)
    allowance = SMALL_FLEET_WEIGHT / (peer_count * peer_count)
    max_weight = MAX_WEIGHT_RATIO * weight / peer_count + allowance
    return max_weight, MAX_LOSS_RATIO * loss if loss > 0 else inf


@kernel
def _get_weight_and_loss(arms: Floats) -> tuple[float, float]:
    weight = level_sum = level_weight = 0.0
    for arm in range(len(arms)):
        weight += arms[arm, at.WEIGHT_SUM]
        level_sum += arms[arm, at.LEVEL_SUM]
        level_weight += arms[arm, at.LEVEL_WEIGHT]
    return weight, level_sum / (level_weight + 1e-12)
