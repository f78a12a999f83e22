"""Exact ledgers and recovery time of a fleet under kills and MQTT packet faults.

python -m benchmarks.faults
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from tests.harness.fault_run import LEDGER_FIELDS, NETWORK_FAULTS, run_faults

MAX_RECOVERY_SECONDS = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"devices": 100, "steps": 10_000, "seed": 0, "network-faults": 3}
    for name, default in {
        **defaults,
        "engine-kills": 20,
        "broker-kills": 5,
        "device-kills": 5,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N")
    options = parser.parse_args()
    fault_counts = dict.fromkeys(NETWORK_FAULTS, options.network_faults)
    fault_counts |= {
        name: getattr(options, f"{name}_kills") for name in ("engine", "broker", "device")
    }
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        result = run_faults(
            Path(directory),
            device_count=options.devices,
            step_count=options.steps,
            fault_counts=fault_counts,
            seed=options.seed,
        )
    totals = zip(LEDGER_FIELDS, result.ledgers.sum(0), result.reported.sum(0), strict=True)
    for field, stored, reported in totals:
        print(f"{field:<18} reported {reported:>16,.3f}   in the ledgers {stored:>16,.3f}")
    are_exact = (result.ledgers == result.reported).all(axis=1)
    print(f"Faults: {fault_counts}\nProxy: {result.injected}")
    elapsed_seconds = time.monotonic() - started
    print(f"{are_exact.sum()} of {len(are_exact)} ledgers exact, in {elapsed_seconds:.0f} s")
    sys.exit(int(not are_exact.all() or max(result.recovery_seconds) > MAX_RECOVERY_SECONDS))


if __name__ == "__main__":
    main()
