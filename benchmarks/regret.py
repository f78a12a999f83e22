"""The regret of `auto` beside that of the baselines.

python -m benchmarks.regret DIRECTORY     every trace in a directory, in seven settings
python -m benchmarks.regret --paper    the paper's traces, against ROW and ROCF
python -m benchmarks.regret --hostile  traces written against `auto`, at three lengths
"""

import argparse
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed

from armful.adapters.experiments import paper
from armful.adapters.experiments.formatting import TextTable
from armful.adapters.experiments.intervals import compute_margin
from armful.adapters.policies.lookup import find_policy
from armful.adapters.simulation.hosting import find_best_fixed_arm, replay_hosting
from armful.adapters.traces.read import read_trace
from armful.adapters.traces.trace import Trace
from armful.engine.core.arrays import Floats
from armful.engine.hosting.app import HostingApp
from armful.engine.protocol.errors import ArmfulError
from armful.plugins.auto import policy as _auto  # noqa: F401 (registers the kernels)
from armful.plugins.auto.compilation import compiler
from tests.harness.adversarial_traces import TraceBuilder, get_adversarial_traces

LEARNERS = ("thompson", "ucb", "epsilon-greedy", "tsallis-switch", "row", "rocf", "exp3")
POLICIES = ("auto", *LEARNERS, "fixed")


class Setting(NamedTuple):
    capacity: int
    switch_cost: float = 1
    feedback_cost: float | None = 1
    label_delay: int = 0

    def __str__(self) -> str:
        return ", ".join("none" if value is None else str(value) for value in self)


SETTINGS = (
    Setting(2),
    Setting(2, switch_cost=10),
    Setting(3),
    Setting(2, label_delay=24),
    Setting(1),
    Setting(1, switch_cost=10),
    Setting(1, feedback_cost=100),
)
ADVERSARIAL_SETTINGS = (Setting(2), Setting(1), Setting(1, feedback_cost=None))
ADVERSARIAL_STEPS = (10**4, 10**5, 10**6)


def compute_regret(trace: Trace, policy: str, setting: Setting, seed: int) -> float:
    """NaN if the policy cannot run in this setting."""
    app = HostingApp(
        arms=trace.arms,
        policy=policy,
        capacity=setting.capacity,
        switch_cost=setting.switch_cost,
        feedback_cost=setting.feedback_cost,
        seed=seed,
    )
    policy_class, problem = find_policy(policy), app.build_problem()
    lacks_feedback = policy_class.needs.full_feedback and problem.feedback_cost is None
    if lacks_feedback or problem.capacity < policy_class.needs.capacity:
        return np.nan
    ledger = replay_hosting(trace, app, policy_class, label_delay=setting.label_delay)
    return ledger.cost - find_best_fixed_arm(trace, app)[1]


def compute_real_regrets(trace: Trace, seeds: int) -> Floats:
    """Per 1,000 steps: by setting, policy and seed."""
    runs = [
        [[compute_regret(trace, p, s, n) for n in range(seeds)] for p in POLICIES] for s in SETTINGS
    ]
    return np.array(runs) / len(trace) * 1000


def build_real_tables(trace_directory: Path, seeds: int, workers: int) -> Iterable[str]:
    files = [path for path in sorted(trace_directory.iterdir()) if path.is_file()]
    files = [path for path in files if path.suffix != ".md" and not path.name.startswith(".")]
    if not files:
        raise ArmfulError(f"{trace_directory} has no traces.")
    traces = [(read_trace(path), seeds) for path in files]
    runs = np.stack(_run_in_parallel(compute_real_regrets, traces, workers), axis=-1)

    means = TextTable(["capacity, switch, feedback, delay", "auto", "±", *POLICIES[1:]], [])
    by_trace = TextTable(["", *(path.name.split(".")[0] for path in files), "worst excess"], [])
    for setting, figures in zip(SETTINGS, runs, strict=True):
        mean, per_trace = figures.mean(axis=(1, 2)), figures.mean(axis=1)
        auto, margin, *baselines = _format_cells(
            [mean[0], compute_margin(figures[0].mean(axis=1)), *mean[1:]]
        )
        means.rows.append([str(setting), auto, margin, *baselines])
        baseline = 1 + int(np.nanargmin(mean[1 : 1 + len(LEARNERS)]))
        excess = (per_trace[0] - per_trace[baseline]).max()
        by_trace.rows.append([f"{setting}: auto", *_format_cells([*per_trace[0], excess])])
        by_trace.rows.append(
            [f"  {POLICIES[baseline]}", *_format_cells([*per_trace[baseline], None])]
        )
    yield f"Regret per 1,000 steps: mean of {len(files)} traces and {seeds} seeds\n{means}"
    yield f"Trace by trace, against the learning baseline with the best mean\n{by_trace}"


def build_paper_tables(seeds: int, workers: int) -> Iterable[str]:
    policies = (paper.AUTO_2, paper.ROW_2, paper.AUTO_1, paper.ROCF)
    names = ("ds", "counter-2", "counter-3", "gap")
    points = [paper.Point(name, 10**6, 4, 1.0, policies) for name in names]
    table = TextTable(["trace", *map(str, policies)], [])
    for point, runs in paper.measure_regrets(points, seeds, workers).items():
        table.rows.append([point.trace, *_format_cells(runs.mean(axis=0), decimals=0)])
    yield f"Regret at a million steps, 4 arms, both costs 1: mean of {seeds} seeds\n{table}"


def compute_adversarial_regrets(build_losses: TraceBuilder, seeds: int) -> Floats:
    """Means by setting and length."""
    means = np.zeros((len(ADVERSARIAL_SETTINGS), len(ADVERSARIAL_STEPS)))
    for column, steps in enumerate(ADVERSARIAL_STEPS):
        for seed in range(seeds):
            trace = Trace(tuple("abcd"), build_losses(steps, seed))
            means[:, column] += [
                compute_regret(trace, "auto", s, seed) / seeds for s in ADVERSARIAL_SETTINGS
            ]
    return means


def build_adversarial_tables(seeds: int, workers: int) -> Iterable[str]:
    traces = get_adversarial_traces()
    runs = np.stack(
        _run_in_parallel(
            compute_adversarial_regrets, [(m, seeds) for m in traces.values()], workers
        ),
        1,
    )
    for setting, figures in zip(ADVERSARIAL_SETTINGS, runs, strict=True):
        rows = zip([*traces, "worst"], [*figures, figures.max(axis=0)], strict=True)
        table = TextTable(
            ["trace", *(f"{steps:,} steps" for steps in ADVERSARIAL_STEPS)],
            [[name, *_format_cells(row, decimals=0)] for name, row in rows],
        )
        yield f"Regret of auto (capacity, switch, feedback, delay: {setting})\n{table}"


def _run_in_parallel(
    job: Callable[..., Floats], cases: Iterable[Any], workers: int
) -> list[Floats]:
    return list(Parallel(workers)(delayed(job)(*case) for case in cases))


def _format_cells(figures: Iterable[Any], decimals: int = 1) -> list[str]:
    return ["" if x is None or np.isnan(x) else f"{x:z,.{decimals}f}" for x in figures]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("trace_directory", nargs="?", type=Path)
    mode.add_argument("--paper", action="store_true")
    mode.add_argument("--hostile", action="store_true")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--workers", type=int, default=-1, help="processes (default: all cores)")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be 1 or more")

    compiler.compile_kernels()
    run_sizes = arguments.seeds, arguments.workers
    if arguments.trace_directory:
        tables = build_real_tables(arguments.trace_directory, *run_sizes)
    else:
        tables = (
            build_paper_tables(*run_sizes)
            if arguments.paper
            else build_adversarial_tables(*run_sizes)
        )
    try:
        print(*tables, sep="\n\n")
    except (ArmfulError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
