"""One line of the speed table."""

import time
from typing import NamedTuple

import numpy as np


class Ratio(NamedTuple):
    """Both figures are rates, so higher is faster."""

    case: str
    unit: str
    ours: float
    peer: str
    theirs: float
    target: float | None = None

    def __str__(self):
        ratio = self.ours / self.theirs
        outcome = ""
        if self.target:
            outcome = f"{self.target:.2g}×, {'met' if ratio >= self.target else 'missed'}"
        return (
            f"| {self.case} | {self.unit} | {_format_rate(self.ours)} "
            f"| {_format_rate(self.theirs)} ({self.peer}) | {ratio:.3g}× | {outcome} |"
        )


def _format_rate(value):
    return f"{value:.3g}" if value < 100 else f"{float(f'{value:.3g}'):,.0f}"


HEADER = "| Case | Unit | Armful | Peer | Ratio | Target |\n|---|---|--:|--:|--:|---|"


def measure_alternately(*functions, rounds=7):
    """Return each function's minimum CPU seconds. They alternate, to share the machine's noise."""
    return np.min(
        [[measure_cpu_seconds(function, 1) for function in functions] for _ in range(rounds)],
        axis=0,
    )


def measure_cpu_seconds(function, repeats=3):
    """Return the minimum CPU seconds of `repeats` calls, because noise only adds time."""
    times = []
    for _ in range(repeats):
        started = time.process_time()
        function()
        times.append(time.process_time() - started)
    return min(times)
