"""The paper's policies beside the regret of a separate implementation of them.

    python benchmarks/reference.py [TRACE_DIRECTORY]

A synthetic figure, or a mean over the real traces, should be within 10%. One that is not fails
the run, unless the reference lies within its 95% interval.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from armful.adapters.experiments.formatting import TextTable
from armful.adapters.experiments.intervals import compute_margin
from armful.adapters.experiments.paper import (
    EXP3,
    ROCF,
    ROW_2,
    ROW_3,
    Point,
    PolicySetting,
    compute_regret,
    measure_regrets,
)
from armful.adapters.traces.read import read_trace
from armful.engine.core.arrays import Floats

TOLERANCE = 0.1

_ALL = (EXP3, ROCF, ROW_2, ROW_3)
SYNTHETIC = {
    Point("ds", 10**6, 4, 1.0, _ALL): (15_543, 11_324, 8_038, 5_993),
    Point("counter-2", 10**6, 4, 1.0, _ALL): (15_521, 11_284, 8_593, 6_371),
    Point("counter-3", 10**6, 4, 1.0, _ALL): (14_876, 11_298, 7_997, 5_951),
    Point("gap", 10**6, 4, 1.0, _ALL): (20_122, 20_127, 43_067, 26_758),
    Point("counter-3", round(10**6.5), 4, 1.0, (EXP3, ROW_2, ROW_3)): (30_600, 14_200, 10_600),
    Point("ds", 10**6, 512, 10.0, (EXP3, ROCF)): (384_000, 20_400),
}

# Regret per 1,000 steps, by the start of the file's name.
REAL_POLICIES = (ROW_2, ROCF, EXP3)
REAL = {
    "beijing": (567, 67, 193),
    "bike": (562, 88, 212),
    "elec2": (550, 64, 183),
    "metro": (550, 59, 150),
    "noaa": (394, 77, 179),
    "occupancy": (428, 79, 165),
    "turbine": (584, 72, 235),
}


class Comparison:
    def __init__(self) -> None:
        self.table = TextTable(["trace and policy", "ours", "reference", "off by", ""], [])
        self.miss_count = 0

    def add(
        self,
        trace: str,
        policies: Sequence[PolicySetting],
        runs: Floats,
        references: Sequence[float],
        *,
        is_checked: bool = True,
    ) -> None:
        """`runs` has a row per seed and a column per policy."""
        for policy, regrets, reference in zip(policies, runs.T, references, strict=True):
            error, margin = regrets.mean() - reference, float(compute_margin(regrets) or 0)
            outcome = ""
            if is_checked and abs(error) > TOLERANCE * reference:
                outcome = "missed" if abs(error) > margin else "off, within the interval"
            self.miss_count += outcome == "missed"
            ours = f"{regrets.mean():,.0f} ± {margin:,.0f}"
            cells = [ours, f"{reference:,.0f}", f"{error / reference:+z.1%}", outcome]
            self.table.rows.append([f"{trace}: {policy}", *cells])


def compare_real(trace_directory: Path, seeds: int, comparison: Comparison) -> None:
    ours, references = [], []
    for name, reference in REAL.items():
        for path in sorted(trace_directory.glob(f"{name}*"))[:1]:
            trace = read_trace(path)
            runs = [
                [compute_regret(trace, e, 1.0, seed) for e in REAL_POLICIES]
                for seed in range(seeds)
            ]
            ours.append(np.array(runs) / len(trace) * 1000)
            references.append(reference)
            comparison.add(
                f"{name}, per 1,000", REAL_POLICIES, ours[-1], reference, is_checked=False
            )
    if not ours:
        sys.exit(
            f"{trace_directory} has no trace with a reference value. Those are: {', '.join(REAL)}."
        )
    means = np.mean(ours, axis=0), np.mean(references, axis=0)
    comparison.add(f"mean of {len(ours)} real traces", REAL_POLICIES, *means)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace_directory", nargs="?", type=Path, help="real traces")
    parser.add_argument("--seeds", type=int, default=10, help="three times as many on real traces")
    parser.add_argument("--workers", type=int, help="processes (default: all cores)")
    arguments = parser.parse_args()

    comparison = Comparison()
    if arguments.trace_directory:
        compare_real(arguments.trace_directory, 3 * arguments.seeds, comparison)
    for point, runs in measure_regrets(list(SYNTHETIC), arguments.seeds, arguments.workers).items():
        title = f"{point.trace}, K={point.arms}, T={point.steps:,}"
        comparison.add(title, point.policies, runs, SYNTHETIC[point])
    print(comparison.table)
    if comparison.miss_count:
        sys.exit(f"{comparison.miss_count} figures are more than {TOLERANCE:.0%} off.")


if __name__ == "__main__":
    main()
