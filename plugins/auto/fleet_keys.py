"""The conversion between the kernels' arrays and the keyed statistics that a fleet exchanges."""

from functools import lru_cache

import numpy as np

from armful.engine.core.arrays import Floats
from armful.engine.core.fleet import FleetStatistics
from armful.plugins.auto import layout as at
from armful.plugins.auto.contribution import compute_contribution
from armful.plugins.auto.credibility import PeerLimits
from armful.plugins.auto.device_state import DeviceState

# With more arms, only the diagonal of the information matrix is shared, so its size stays linear.
MAX_PAIRED_ARMS = 64

_CONTEXT_PREFIX = "context/"
_NO_DEVICE = np.zeros(at.SHARED_DEVICE_FIELD_COUNT)
_NO_ARMS, _NO_PAIRS, _NO_CONTEXTS = np.zeros((0, 0)), np.zeros((0, 0, 0)), np.zeros((0, 0, 0))
_LONE_ARRAYS = (_NO_DEVICE, _NO_ARMS, _NO_PAIRS, _NO_ARMS, _NO_PAIRS, _NO_CONTEXTS)


def build_statistics(state: DeviceState, group: str, limits: PeerLimits) -> dict[str, Floats]:
    """Return the fleet statistics of a device in `group`, scaled down to `limits`."""
    shared_device = np.zeros(at.SHARED_DEVICE_FIELD_COUNT)
    statistics: dict[str, Floats] = {"device": shared_device}
    if not state.device[at.TOTAL_LABEL_COUNT]:
        return statistics
    arm_count, context_count = len(state.arms), len(state.contexts)
    paired_count = arm_count if arm_count <= MAX_PAIRED_ARMS else 0
    arms = np.zeros((arm_count, at.SHARED_ARM_FIELD_COUNT))
    pairs = np.zeros((paired_count, paired_count, 1))
    shape = (context_count if context_count > 1 else 0, arm_count, at.SHARED_CONTEXT_FIELD_COUNT)
    contexts = np.zeros(shape)
    compute_contribution.run(
        state.device,
        state.arms,
        state.estimates,
        state.contexts,
        shared_device,
        arms,
        pairs,
        contexts,
        limits.weight,
        limits.loss,
    )
    for suffix in ("", f"/{group}") if group else ("",):
        statistics["arms" + suffix] = arms
        if paired_count:
            statistics["pairs" + suffix] = pairs
    if context_count > 1:
        for name, index in state.context_indices.items():
            if state.contexts[index, at.CONTEXT_COUNT]:
                statistics[_CONTEXT_PREFIX + name] = contexts[index]
    return statistics


def read_statistics(
    state: DeviceState, fleet: FleetStatistics | None, group: str
) -> tuple[list[str], tuple[Floats, Floats, Floats, Floats, Floats, Floats]]:
    """Return the names of the contexts, and the fleet arguments of `plan_lease`."""
    names = list(state.context_indices)
    if fleet is None and len(names) == 1:
        return names, _LONE_ARRAYS
    totals, arm_count = fleet.totals if fleet else {}, len(state.arms)
    keys = [_CONTEXT_PREFIX + name for name in names]
    if new_keys := sorted(key for key in totals.keys() - keys if key.startswith(_CONTEXT_PREFIX)):
        keys += new_keys[: state.max_context_count - len(names)]
        names = [key.removeprefix(_CONTEXT_PREFIX) for key in keys]
    missing = _get_zeros(arm_count, at.SHARED_CONTEXT_FIELD_COUNT)
    return names, (
        # Copies have the layout and the flags that the kernel was compiled for, also when decoded.
        totals.get("device", _NO_DEVICE).copy(),
        totals.get("arms", _get_zeros(arm_count, at.SHARED_ARM_FIELD_COUNT)).copy(),
        totals.get("pairs", _NO_PAIRS).copy(),
        totals.get(f"arms/{group}", _NO_ARMS).copy(),
        totals.get(f"pairs/{group}", _NO_PAIRS).copy(),
        np.array([totals.get(key, missing) for key in keys]),
    )


@lru_cache(maxsize=64)
def _get_zeros(arm_count: int, field_count: int) -> Floats:
    return np.zeros((arm_count, field_count))
