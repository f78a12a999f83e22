"""The cost of `auto` on fleet traces, beside an A/B test and Vowpal Wabbit's contextual bandit.

python -m benchmarks.fleets TRACE_DIRECTORY [--suites cost default robustness memory]

A figure is the excess cost per 1,000 steps: the total cost less that of serving the best single
model, chosen in hindsight, on every device. The columns are shuffled for each seed.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from armful.adapters.experiments.formatting import TextTable
from armful.adapters.experiments.intervals import compute_mean_margin
from armful.adapters.policies.lookup import find_policy
from armful.adapters.simulation.fleet import replay_fleet
from armful.adapters.simulation.settings import SimulationSettings
from armful.adapters.traces.read import read_recording
from armful.engine.hosting.app import Arm, HostingApp
from armful.plugins.auto.compilation import compiler
from benchmarks.fleet_baselines import run_ab_test, run_greedy_packing, run_vowpal_wabbit


class Setting(NamedTuple):
    capacity: int = 2
    switch_cost: float = 1
    label_rate: float = 0.1
    label_delay: int = 24

    def __str__(self):
        return ", ".join(map(str, self))


SPARSE = Setting()
SETTINGS = (
    Setting(label_rate=1, label_delay=0),
    Setting(label_rate=1),
    SPARSE,
    Setting(capacity=3),
    Setting(capacity=1),
    Setting(switch_cost=10),
)
INVERTED_RATE_FACTOR = 100
MEMORY_CAPACITY = 4


def load_fleet(path):
    """Return the traces in `path` by device, with their losses and contexts in memory."""
    return {
        device: replace(
            trace,
            losses=np.array(trace.losses[:], float),
            contexts=trace.get_contexts(0, len(trace)),
        )
        for device, trace in read_recording(path).traces.items()
    }


def shuffle_arms(traces, seed):
    arms = next(iter(traces.values())).arms
    order = np.random.default_rng(seed).permutation(len(arms))
    arms = tuple(arms[index] for index in order)
    return {
        name: replace(t, arms=arms, losses=t.losses.take(order, 1)) for name, t in traces.items()
    }


def get_totals(traces):
    return sum(trace.losses.sum(axis=0) for trace in traces.values())


def run_auto(traces, setting, seed, *, memory_mb=None, observe="hosted", **app_fields):
    """Return the total cost of the devices, without one named "inverted"."""
    app_fields = {"arms": next(iter(traces.values())).arms, **app_fields}
    app = HostingApp(
        capacity=setting.capacity, switch_cost=setting.switch_cost, seed=seed, **app_fields
    )
    simulation = SimulationSettings(
        label_delay=setting.label_delay,
        label_rate=setting.label_rate,
        observe=observe,
        memory_mb=memory_mb,
    )
    ledgers = replay_fleet(traces, app, find_policy("auto"), simulation).ledgers
    return sum(ledger.cost for device, ledger in ledgers.items() if device != "inverted")


def run_alone(traces, setting, seed):
    return run_auto(traces, setting, seed, fleet_learning=False)


def run_with_inverted_device(traces, setting, seed):
    first = next(iter(traces.values()))
    inverted = replace(
        first,
        losses=np.tile(1 - first.losses, (INVERTED_RATE_FACTOR, 1)),
        contexts=np.tile(first.contexts, INVERTED_RATE_FACTOR),
    )
    slowed = {
        device: replace(trace, fleet_steps=INVERTED_RATE_FACTOR * np.arange(len(trace)))
        for device, trace in traces.items()
    }
    return run_auto(slowed | {"inverted": inverted}, setting, seed)


def list_cases(suite):
    """Yield a name, a setting and a function of (traces, setting, seed, sizes_mb) for each row."""

    def ignore_sizes(run):
        return lambda traces, setting, seed, _: run(traces, setting, seed)

    def with_default(quantile):
        def run(traces, setting, seed, _):
            ranked = get_totals(traces).argsort()
            arm = next(iter(traces.values())).arms[ranked[int(quantile * len(ranked))]]
            return run_auto(traces, setting, seed, default_arm=arm)

        return run

    def with_contexts(count):
        def run(traces, setting, seed, _):
            rng, names = np.random.default_rng(seed), ("", *map(str, range(count)))
            traces = {
                device: replace(
                    t,
                    contexts=rng.integers(1, count + 1, len(t)) if count else None,
                    context_names=names,
                )
                for device, t in traces.items()
            }
            return run_auto(traces, setting, seed)

        return run

    def with_unrelated_devices(run):
        def run_unrelated(traces, setting, seed, _):
            rng = np.random.default_rng(seed)
            return run(
                {
                    d: replace(t, losses=rng.permutation(t.losses, axis=1))
                    for d, t in traces.items()
                },
                setting,
                seed,
            )

        return run_unrelated

    def with_memory(memory_mb, method):
        def run(traces, setting, seed, sizes_mb):
            names = next(iter(traces.values())).arms
            arms = tuple(Arm(name, size_mb=sizes_mb[name]) for name in names)
            if method == "greedy packing":
                return run_greedy_packing(traces, setting, seed, arms, memory_mb)
            if method == "count that always fits":
                app = HostingApp(arms=arms, capacity=setting.capacity)
                setting = setting._replace(capacity=app.build_problem(memory_mb=memory_mb).capacity)
            return run_auto(traces, setting, seed, arms=arms, memory_mb=memory_mb)

        return run

    if suite == "cost":
        for setting in SETTINGS:
            yield "auto", setting, ignore_sizes(run_auto)
    elif suite == "baselines":
        for setting in SETTINGS:
            yield "auto without fleet learning", setting, ignore_sizes(run_alone)
            yield "A/B test", setting, ignore_sizes(run_ab_test)
    elif suite == "vowpal-wabbit":
        for setting in SETTINGS[:3]:
            yield "Vowpal Wabbit", setting, ignore_sizes(run_vowpal_wabbit)
    elif suite == "default":
        yield "best model as the default", SPARSE, with_default(0)
        yield "median model as the default", SPARSE, with_default(0.5)
    elif suite == "robustness":
        yield "with an inverted device", SPARSE, ignore_sizes(run_with_inverted_device)
        yield "no contexts", SPARSE, with_contexts(0)
        yield "4 random contexts", SPARSE, with_contexts(4)
        yield "unrelated devices", SPARSE, with_unrelated_devices(run_auto)
        yield "unrelated, without fleet learning", SPARSE, with_unrelated_devices(run_alone)
    else:
        for memory_mb in (0.3, 1.0):
            for method in ("auto", "count that always fits", "greedy packing"):
                yield (
                    f"{memory_mb} MB, {method}",
                    Setting(MEMORY_CAPACITY),
                    with_memory(memory_mb, method),
                )


def measure_excess(traces, sizes_mb, setting, run, seed):
    traces = shuffle_arms(traces, seed)
    baseline = get_totals(traces).min() + setting.switch_cost * len(traces)
    return 1000 * (run(traces, setting, seed, sizes_mb) - baseline) / sum(map(len, traces.values()))


def main():
    suites = ("cost", "baselines", "vowpal-wabbit", "default", "robustness", "memory")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace_directory", type=Path, help="Parquet traces, each with a JSON file")
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--seeds", type=int, default=8)
    arguments = parser.parse_args()
    paths = sorted(arguments.trace_directory.glob("*.parquet"))
    if not paths or arguments.seeds < 1:
        parser.error("expected a directory with Parquet files, and at least one seed")
    fleets = [
        (load_fleet(path), json.loads(path.with_suffix(".json").read_text())["model_size_mb"])
        for path in paths
    ]
    find_policy("auto")
    compiler.compile_kernels()
    header = [
        "capacity, switch cost, label rate, delay",
        "mean",
        "±",
        *(path.stem for path in paths),
    ]
    for suite in arguments.suites:
        table = TextTable(header, [])
        for name, setting, run in list_cases(suite):
            seeds = range(arguments.seeds)
            excess = np.array(
                [[measure_excess(*fleet, setting, run, s) for s in seeds] for fleet in fleets]
            )
            figures = [
                excess.mean(),
                compute_mean_margin(excess.mean(axis=0)),
                *excess.mean(axis=1),
            ]
            table.rows.append(
                [f"{setting}: {name}", *("" if x is None else f"{x:z.1f}" for x in figures)]
            )
        print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
