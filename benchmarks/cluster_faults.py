"""How long real clients go without a decision when a NATS node or a worker fails.

Set $NATS_SERVER, or pass --current, to use another nats-server than the system's.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.harness.cluster_fault_run import FaultRun

# Each run kills the leader of the next of these streams, which is the worst node to lose.
LEADER_STREAMS = ("ARMFUL_STATE", "$MQTT_sess", "$MQTT_msgs", "ARMFUL_CONTROL", "$MQTT_rmsgs")
NODE_WATCH_SECONDS = 25  # past the end of the workers' failover mode


def inject_node_fault(run, index, options):
    node = run.nats.find_leader(LEADER_STREAMS[index % len(LEADER_STREAMS)])
    yield "A node is killed", run.inject_fault(node.kill, min_seconds=NODE_WATCH_SECONDS)
    if options.restart:
        yield "It restarts", run.inject_fault(node.start, min_seconds=NODE_WATCH_SECONDS)


def inject_worker_faults(run, *_):
    first, second, third = run.workers
    yield "A worker is killed", run.inject_fault(first.kill, [second, third])
    yield "A worker joins", run.inject_fault(first.start)
    yield "A worker is suspended", run.inject_fault(second.suspend, [first, third])
    yield "It resumes", run.inject_fault(second.resume, min_seconds=3)
    yield "A worker gets SIGTERM", run.inject_fault(third.process.terminate, [first, second])


def main():
    scenarios = {"node": inject_node_fault, "workers": inject_worker_faults}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--devices", type=int, default=12)
    parser.add_argument("--current", action="store_true", help="use the test extra's nats-server")
    parser.add_argument("--restart", action="store_true", help="then restart the killed node")
    parser.add_argument("--logs", type=Path, help="a new directory in which to keep the logs")
    options = parser.parse_args()
    outages, inexact_count = defaultdict(list), 0
    with tempfile.TemporaryDirectory() as temporary_directory:
        for index in range(options.runs):
            directory = (options.logs or Path(temporary_directory)) / str(index)
            with FaultRun(directory, options.devices, 3, 16, options.current) as run:
                for fault, seconds in scenarios[options.scenario](run, index, options):
                    outages[fault].append(seconds)
                    load = os.getloadavg()[0]
                    print(f"Run {index}: {fault}: {seconds:.1f} s at load {load:.1f}", flush=True)
                inexact_count += len(run.list_inexact_ledgers())
    print(f"{'Longest outage of any device':<30}{'median':>8}{'max':>8}")
    for fault, values in outages.items():
        print(f"{fault:<30}{statistics.median(values):>7.1f}s{max(values):>7.1f}s")
    print(f"{inexact_count} of {options.runs * options.devices} ledgers inexact")
    sys.exit(bool(inexact_count))


if __name__ == "__main__":
    main()
