"""How often the interval of estimated savings covers the truth, and what the holdout costs.

python -m benchmarks.savings DIRECTORY_OF_FLEET_TRACES [--seeds N] [--label-rate P] ...
"""

import argparse
from pathlib import Path

import numpy as np

from armful.adapters.policies.lookup import find_policy
from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.settings import SimulationSettings
from armful.adapters.traces.read import read_recording
from armful.engine.hosting.app import HostingApp

HEADER = (
    "| Trace | Default arm | Savings | Estimate | Half-width | Has estimate | Covers | "
    "Excludes zero | Holdout cost |\n|---|---|--:|--:|--:|--:|--:|--:|--:|"
)


def measure_savings(recording, column, options):
    """Return a table row's figures with `column` as the default arm. Costs are per 1,000 steps."""
    policy = find_policy(options.policy)
    without_holdout = type(policy.__name__, (policy,), {"allows_holdout": False})
    settings = SimulationSettings(
        label_delay=options.label_delay, label_rate=options.label_rate, observe=options.observe
    )
    default_cost = sum(trace.totals[column] + 1 for trace in recording.traces.values())
    runs = []
    for seed in range(options.seed, options.seed + options.seeds):
        app = HostingApp(
            arms=tuple(np.random.default_rng(seed).permutation(recording.arms).tolist()),
            default_arm=recording.arms[column],
            capacity=options.capacity,
            seed=seed,
        )
        result = replay_fleet(recording.traces, app, policy, settings)
        baseline = replay_fleet(recording.traces, app, without_holdout, settings)
        savings = result.savings
        runs.append(
            [
                default_cost - result.cost,
                savings.estimate,
                savings.ci95,
                result.cost - baseline.cost,
            ]
        )
    truth, estimate, half_width, holdout_cost = np.array(runs, float).T * 1000 / recording.steps
    has_estimate = ~np.isnan(estimate)
    divisor = has_estimate.sum() or np.nan
    means = [truth.mean(), np.nansum(estimate) / divisor, np.nansum(half_width) / divisor]
    counts = [has_estimate, abs(estimate - truth) <= half_width, abs(estimate) > half_width]
    return [
        *(f"{mean:.1f}" for mean in means),
        *(f"{count.sum()}/{options.seeds}" for count in counts),
        f"{holdout_cost.mean():z.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--policy", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--capacity", type=int, default=2)
    parser.add_argument("--label-rate", type=float, default=0.5)
    parser.add_argument("--label-delay", type=int, default=24)
    parser.add_argument("--observe", choices=["hosted", "served"], default="hosted")
    parser.add_argument("--default", nargs="+", choices=["median", "best"], default=["median"])
    options = parser.parse_args()
    print(HEADER)
    for path in sorted(options.directory.glob("*.parquet")):
        recording = read_recording(path)
        ranked = np.argsort(sum(trace.totals for trace in recording.traces.values()))
        for rank in options.default:
            column = ranked[0 if rank == "best" else len(ranked) // 2]
            figures = measure_savings(recording, column, options)
            print("|", " | ".join([f"`{path.stem}`", rank, *figures]), "|", flush=True)


if __name__ == "__main__":
    main()
