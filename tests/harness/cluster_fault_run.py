"""Three NATS nodes and their workers under faults, with real clients behind a load balancer."""

import threading
import time
from contextlib import ExitStack
from itertools import pairwise

from armful import Device
from tests.harness.cluster import Nats, start_workers, wait_until_balanced
from tests.harness.cluster_load_balancer import LoadBalancer
from tests.harness.processes import wait_until

PICK_INTERVAL_SECONDS = 0.05
LOSS = 0.25
# A lease ends every half second, so a gap in a device's decisions is an outage.
CONFIG = """
[apps.cams]
arms = ["tiny", "day", "night", "rain"]
policy = "ucb"
params = { batch = 10 }
"""


class FaultRun(ExitStack):
    """While it is entered, every device picks and reports continuously."""

    def __init__(self, directory, device_count, worker_count, partition_count, current=False):
        super().__init__()
        self._directory, self._worker_count = directory, worker_count
        self.nats = Nats(directory, 3, partition_count, current=current)
        names = [f"cam-{index}" for index in range(device_count)]
        self.decision_times = {name: [] for name in names}
        """By device, the monotonic time at which each new decision was first used."""
        self._step_counts = dict.fromkeys(names, 0)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run_devices, daemon=True)

    def __enter__(self):
        with ExitStack() as stack:
            nats = stack.enter_context(self.nats)
            self.workers = start_workers(stack, self._directory, nats, self._worker_count, CONFIG)
            url = stack.enter_context(LoadBalancer([node.mqtt_port for node in nats.nodes])).url
            self._devices = {
                name: stack.enter_context(
                    Device("cams", name, broker=url, load=str, spool=self._directory / name)
                )
                for name in self.decision_times
            }
            assert all(device.ready(120) for device in self._devices.values())
            self._thread.start()
            stack.callback(self._stop_devices)
            self._wait_for_decisions(time.monotonic())
            self.push(stack.pop_all())
        return self

    def inject_fault(self, inject, live_workers=None, min_seconds=0.5):
        """Call `inject`, and return the longest time for which any device then had no decision.

        It watches until `live_workers` share the partitions, for at least `min_seconds`, and until
        every device has had a decision after that.
        """
        start_time = time.monotonic()
        inject()
        wait_until_balanced(*(live_workers or self.workers))
        time.sleep(max(0.0, start_time + min_seconds - time.monotonic()))
        self._wait_for_decisions(time.monotonic())
        return max(
            later - max(earlier, start_time)
            for times in self.decision_times.values()
            for earlier, later in pairwise(times[:])
        )

    def list_inexact_ledgers(self):
        """Stop the devices, and return those whose ledger differs from what they reported."""
        self._stop_devices()
        assert all(device.flush(120) for device in self._devices.values())
        records = self.nats.read_devices()
        return [
            name
            for name, count in self._step_counts.items()
            if (records[name]["steps"], records[name]["loss"]) != (count, count * LOSS)
        ]

    def _wait_for_decisions(self, after):
        times = self.decision_times.values()
        wait_until(lambda: all(len(each) > 1 and each[-2] > after for each in times), timeout=120)

    def _stop_devices(self):
        self._stopping.set()
        self._thread.join()

    def _run_devices(self):
        decision_ids = {}
        while not self._stopping.wait(PICK_INTERVAL_SECONDS):
            for name, device in self._devices.items():
                if decision_ids.get(name) != (decision_id := device.decision.id):
                    decision_ids[name] = decision_id
                    self.decision_times[name].append(time.monotonic())
                pick = device.pick(None)
                device.report(pick, dict.fromkeys(pick.models, LOSS))
                self._step_counts[name] += 1
