"""How the engine's time per event, memory and disk grow with the number of devices and arms.

    python -m benchmarks.scale [DEVICESxARMS ...]

Each case runs in its own process, on the real engine and SQLite store, without a broker.
"""

import argparse
import gc
import json
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

import armful.plugins.auto.policy  # noqa: F401 (it registers the kernels)
from armful.adapters.cli.serve import GC_THRESHOLDS
from armful.adapters.policies.runner import SubprocessRunner
from armful.engine.runtime.limits import Limits
from armful.plugins.auto.compilation import compiler
from tests.harness.engine import EngineHarness, run_coroutine

CASES = ["1000x16", "10000x16", "100000x16", "1000x100", "1000x500"]
CONTEXTS = ("day", "night")
BATCH_EVENT_COUNT = 50
TIMED_DEVICE_COUNT = 500
TIMED_BATCH_COUNT = 20
BUSY_DEVICE_COUNT = 20
BUSY_LEASE_COUNT = 150


@dataclass
class DeviceState:
    decision: dict
    seq: int = 0
    offset: int = 0


class Fleet:
    """Devices that follow the engine's decisions. `cpu_seconds` counts only the engine."""

    def __init__(self, harness):
        self.harness, self.devices, self.rng = harness, {}, random.Random(0)
        self.error_rates = {arm: self.rng.uniform(0.1, 0.6) for arm in harness.settings["arms"]}
        self.cpu_seconds, self.event_count = 0.0, 0

    def send_hellos(self, names):
        for name in names:
            self.harness.enqueue("hello", {"protocol": 2}, name)
        self.run_engine()

    def send_batches(self, names, batch_size=BATCH_EVENT_COUNT):
        """Send `batch_size` events from each device or, with None, the rest of its lease."""
        for name in names:
            device = self.devices[name]
            count = batch_size or max(device.decision["steps"] - device.offset, 1)
            self.harness.enqueue("loss", [self.build_event(device) for _ in range(count)], name)
            self.event_count += count
        self.run_engine()

    def measure_event_time(self, groups, batch_size):
        """Send a batch from each of `groups`, and return the engine's CPU-µs per event."""
        self.cpu_seconds, self.event_count = 0.0, 0
        for names in groups:
            self.send_batches(names, batch_size)
        return self.cpu_seconds / self.event_count * 1e6

    def build_event(self, device):
        decision, context = device.decision, self.rng.choice(CONTEXTS)
        losses = {arm: float(self.rng.random() < self.error_rates[arm]) for arm in decision["arms"]}
        device.seq, device.offset = device.seq + 1, device.offset + 1
        return {
            "seq": device.seq - 1,
            "decision": decision["id"],
            "offset": device.offset - 1,
            "origin": "0",
            "context": context,
            "served": decision["active"],
            "losses": losses,
        }

    def run_engine(self):
        harness = self.harness
        harness.now += 0.25
        start = time.process_time()
        while harness.engine.has_work():
            run_coroutine(harness.engine.step())
        self.cpu_seconds += time.process_time() - start
        for message in harness.published:
            *_, name, leaf = message.topic.split("/")
            assert leaf != "error", message
            if leaf == "decision":
                full = json.loads(message.payload)
                decision = {key: full[key] for key in ("id", "arms", "active", "steps")}
                device = self.devices.setdefault(name, DeviceState(decision))
                if decision["id"] > device.decision["id"]:
                    device.decision, device.offset = decision, 0
        harness.published.clear()
        harness.acknowledged.clear()


def split_into_groups(names):
    return [names[start : start + 100] for start in range(0, len(names), 100)]


def measure_case(device_count, arm_count):
    """Return one row of the table."""
    with tempfile.TemporaryDirectory() as directory:
        arms = [f"model-{index}" for index in range(arm_count)]
        harness = EngineHarness(Path(directory), Limits(history_days=0), policy="auto", arms=arms)
        harness.restart(runner=SubprocessRunner(), retain_events=False)  # as `armful serve` does
        gc.set_threshold(*GC_THRESHOLDS)
        compiler.compile_kernels()  # or its time and memory would count as the devices'
        fleet, process = Fleet(harness), psutil.Process()
        fleet.send_hellos(["first"])
        fleet.send_batches(["first"])
        initial_bytes = process.memory_info().rss
        names = [f"device-{index}" for index in range(device_count)]
        for group in split_into_groups(names):
            fleet.send_hellos(group)
            fleet.send_batches(group)
        timed_names = fleet.rng.sample(names, TIMED_DEVICE_COUNT)
        groups = split_into_groups(timed_names) * TIMED_BATCH_COUNT
        new_time = fleet.measure_event_time(groups, BATCH_EVENT_COUNT)
        memory_bytes = process.memory_info().rss - initial_bytes
        groups = [timed_names[:BUSY_DEVICE_COUNT]] * BUSY_LEASE_COUNT
        busy_time = fleet.measure_event_time(groups, None)
        start = time.process_time()
        harness.restart()
        restart_seconds = time.process_time() - start
        harness.store.close()
        disk_bytes = sum(path.stat().st_size for path in Path(directory).iterdir())
    return (
        f"| {device_count:,} | {arm_count} | {new_time:.1f} | {busy_time:.1f} "
        f"| {memory_bytes / device_count / 1000:.1f} | {disk_bytes / device_count / 1000:.1f} "
        f"| {restart_seconds:.1f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES, metavar="DEVICESxARMS")
    print("| Devices | Arms | µs per event, new | Busy | Memory, KB per device ", end="")
    print(
        "| Disk, KB per device | Restart scan, CPU s |\n|--:|--:|--:|--:|--:|--:|--:|", flush=True
    )
    for case in parser.parse_args().cases:
        with ProcessPoolExecutor(1) as executor:
            print(executor.submit(measure_case, *map(int, case.split("x"))).result(), flush=True)


if __name__ == "__main__":
    main()
