"""The device client: its speed beside River, and the cost of never waiting for a decision.

    python -m benchmarks.speed_client                  the speed ratios
    python -m benchmarks.speed_client --trace FILE     live cost against replay, on a loss trace

It needs the `test` extra and Mosquitto.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from river import bandit, proba

import armful
from armful.adapters.traces.read import read_trace
from benchmarks import ratios
from benchmarks.ratios import Ratio
from tests.harness.live import Engine, Mosquitto

ARMS = ["tiny", "day", "night", "rain"]
CONFIG = f'[apps.cams]\narms = {json.dumps(ARMS)}\nloss = "zero_one"\n'
MAX_CONCURRENT_DEVICES = 16


def measure_client_speed(directory, step_count=50_000):
    """Yield steps per CPU-second, including the spool and the client's background thread."""
    rng = np.random.default_rng(0)
    losses_by_step = rng.beta([4, 3, 3.5, 5], 4, (step_count, len(ARMS))).tolist()
    table = [dict(zip(ARMS, row, strict=True)) for row in losses_by_step]
    contexts = rng.choice(["indoor", "outdoor"], step_count).tolist()

    def run_river():
        policy = bandit.ThompsonSampling(reward_obj=proba.Beta(), seed=0)
        for losses in table:
            arm = policy.pull(ARMS)
            policy.update(arm, losses[arm] < 0.5)

    def run_device(device, submit):
        for values, context in zip(table, contexts, strict=True):
            pick = device.pick(context=context)
            submit(pick, {arm: values[arm] for arm in pick.models})
        assert device.flush(300)

    with Mosquitto(directory) as broker, Engine(directory, broker.url, CONFIG):
        for method in ("report", "record"):
            options = {"broker": broker.url, "spool": directory / method, "spare_slot": True}
            with armful.Device("cams", method, load=str, **options) as device:
                assert device.fresh(120)
                run = partial(run_device, device, getattr(device, method))
                ours, theirs = step_count / ratios.measure_alternately(run, run_river)
            yield Ratio(
                f"client pick and {method}", "steps/CPU-s", ours, "River Thompson", theirs, 2
            )


def measure_import_speed(_directory):
    def count_imports_per_second(statement):
        code = f"import time; t = time.process_time(); {statement}; print(time.process_time() - t)"
        runs = [subprocess.check_output([sys.executable, "-c", code]) for _ in range(5)]
        return 1 / min(map(float, runs))

    ours = count_imports_per_second("from armful import Device")
    theirs = count_imports_per_second("import river.bandit")
    yield Ratio("importing the client", "1/CPU-s", ours, "river.bandit", theirs, 2)


def serve_trace(trace_path, url, directory, picks_per_second, app):
    """Serve a trace without calling `fresh`. Return the achieved picks per second."""
    trace = read_trace(trace_path)
    table = [dict(zip(trace.arms, row, strict=True)) for row in trace.losses[:].tolist()]
    with armful.Device(app, "d", broker=url, spool=directory / app, load=str) as device:
        assert device.ready(120)
        started_at = time.monotonic()
        for step, losses in enumerate(table):
            if picks_per_second:
                time.sleep(max(started_at + step / picks_per_second - time.monotonic(), 0))
            while not (pick := device.pick()):
                device.ready()
            device.report(pick, {arm: losses[arm] for arm in pick.models})
        rate = len(table) / (time.monotonic() - started_at)
        assert device.flush(120)
    return rate


def compare_with_replay(trace_path, directory, picks_per_second, seed_count):
    """Return one table row: the mean live cost and replay cost over `seed_count` seeds."""
    arms, apps = json.dumps(read_trace(trace_path).arms), [f"s{i}" for i in range(seed_count)]
    config = "".join(f"[apps.{app}]\narms = {arms}\nseed = {app[1:]}\n" for app in apps)
    with Mosquitto(directory) as broker, Engine(directory, broker.url, config) as engine:
        serve = partial(serve_trace, trace_path, broker.url, directory, picks_per_second)
        # An unthrottled device needs a core to itself.
        with ProcessPoolExecutor(MAX_CONCURRENT_DEVICES if picks_per_second else 1) as pool:
            rates = list(pool.map(serve, apps))
        status = subprocess.check_output(
            [sys.executable, "-m", "armful", "status", "--json", "--state", engine.state]
        )
        live_costs = [device["cost"] for device in json.loads(status)["devices"]]
    replay_costs = [
        armful.replay(trace_path, config=engine.config, app=app, device="d").cost for app in apps
    ]
    live, replayed = np.mean(live_costs), np.mean(replay_costs)
    error = np.sqrt((np.var(live_costs, ddof=1) + np.var(replay_costs, ddof=1)) / seed_count)
    excess = f"{live / replayed - 1:+.1%} ± {1.96 * error / replayed:.1%}"
    return f"| {np.mean(rates):,.0f} | {live:,.0f} | {replayed:,.0f} | {excess} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trace", type=Path, help="a CSV file of losses, one column per arm")
    parser.add_argument("--seeds", type=int, default=48)
    parser.add_argument("--rates", type=float, nargs="+", default=[400, 0], help="0: unthrottled")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if options.trace:
            print("| Picks a second | Live cost | Replay cost | Excess, 95% interval |")
            print("|--:|--:|--:|--:|")
            for rate in options.rates:
                directory = Path(tempfile.mkdtemp(dir=temporary))
                print(
                    compare_with_replay(options.trace, directory, rate, options.seeds), flush=True
                )
        else:
            print(ratios.HEADER)
            for measure in (measure_client_speed, measure_import_speed):
                print(*measure(Path(temporary)), sep="\n")


if __name__ == "__main__":
    main()
