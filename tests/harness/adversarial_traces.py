"""Four-arm traces designed against `auto`, each aimed at one of its parts."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from armful.engine.core.arrays import Floats

TraceBuilder = Callable[[int, int], Floats]
"""From a number of steps and a seed to the losses."""

HALF_PERIODS = (1, 2, 3, 10, 30, 100, 150, 200, 300, 500, 1000, 3000, 30_000)


def build_alternating(half_period: int, steps: int, seed: int = 0) -> Floats:
    """Two arms lose 0 while the other two lose 1, and then they swap."""
    return (np.arange(steps)[:, None] // half_period + [0, 0, 1, 1]) % 2.0


def build_alternating_with_constant(half_period: int, steps: int, seed: int = 0) -> Floats:
    """The best arm is one that never leads."""
    losses = build_alternating(half_period, steps)
    losses[:, 0] = 0.45
    return losses


def build_rotating(period: int, steps: int, seed: int = 0) -> Floats:
    """Each arm in turn loses 0, and the rest 1."""
    return 1.0 * ((np.arange(steps)[:, None] // period + np.arange(4)) % 4 > 0)


def build_reversing(period: int, steps: int, seed: int = 0) -> Floats:
    """Periods in which the previous step's best arm is best again, between others."""
    is_reversed = np.arange(steps)[:, None] // period % 2
    return np.where(is_reversed, build_alternating(1, steps), build_alternating(4, steps))


def build_changing(
    share: float, before: Sequence[float], after: Sequence[float], steps: int, seed: int = 0
) -> Floats:
    """0/1 losses whose means change after that share of the steps."""
    means = np.where(np.arange(steps)[:, None] < share * steps, before, after)
    return 1.0 * (np.random.default_rng(seed).random(means.shape) < means)


def get_adversarial_traces() -> dict[str, TraceBuilder]:
    traces: dict[str, TraceBuilder] = {}
    for steps in HALF_PERIODS:
        traces[f"alternating every {steps}"] = partial(build_alternating, steps)
    for steps in (1, 100, 200, 1000):
        traces[f"alternating, one constant, {steps}"] = partial(
            build_alternating_with_constant, steps
        )
    for steps in (100, 1000):
        traces[f"rotating every {steps}"] = partial(build_rotating, steps)
    for steps in (1000, 3000):
        traces[f"reversing every {steps}"] = partial(build_reversing, steps)
    for share in (0.01, 0.1, 0.4):
        for name, before, after in (
            ("leader goes bad", (0.1, 0.5, 0.4, 0.5), (0.9, 0.5, 0.4, 0.5)),
            ("leader slips", (0.3, 0.5, 0.4, 0.5), (0.45, 0.5, 0.4, 0.5)),
            ("poor arm turns best", (0.4, 0.5, 0.9, 0.5), (0.4, 0.5, 0.05, 0.5)),
            ("close arm turns best", (0.4, 0.5, 0.42, 0.5), (0.4, 0.5, 0.05, 0.5)),
        ):
            traces[f"{name} at {share:.0%}"] = partial(build_changing, share, before, after)
    for gap in (0.005, 0.01, 0.02):
        means = (0.5, 0.5 - gap, 0.5, 0.5)
        traces[f"best by {gap}"] = partial(build_changing, 0, means, means)
    return traces
