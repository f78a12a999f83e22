"""Time and memory of `armful replay` on traces that are larger than it may hold.

    python -m benchmarks.large_traces [--steps 1000000 10000000] [--arms 32] [--formats csv ...]

Ten million steps of 32 arms need about 5 GB in the temporary directory.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

FORMATS = ("parquet", "csv", "long.parquet", "fleet.parquet")
FLEET_DEVICES = 100


def write_trace(path: Path, steps: int, arms: int) -> None:
    """Write losses with four decimals. Parquet has row groups of a million rows."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet

    def iterate_tables() -> Iterator[pa.Table]:
        rng = np.random.default_rng(0)
        means = rng.uniform(0.5, 1, (arms, 1))
        names = [f"arm{arm}" for arm in range(arms)]
        for start in range(0, steps, 1 << 20):
            step = np.arange(start, min(start + (1 << 20), steps))
            losses = (rng.random((arms, len(step))) * means).round(4)
            columns = dict(zip(names, losses, strict=True))
            if "long" in path.name:
                for name, loss in columns.items():
                    yield pa.table({"step": step, "arm": pa.repeat(name, len(step)), "loss": loss})
            elif "fleet" in path.name:
                fleet = {"step": step // FLEET_DEVICES, "device": step % FLEET_DEVICES}
                yield pa.table({**fleet, "context": step // 1000 % 3, **columns})
            else:
                yield pa.table(columns)

    make_writer = csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter
    with make_writer(str(path), next(iterate_tables()).schema) as writer:
        for table in iterate_tables():
            writer.write_table(table)


def measure_replay(path: Path, policy: str) -> tuple[float, float, float]:
    """Return the process's CPU seconds and peak megabytes, and the regret."""
    command = [sys.executable, "-m", "armful", "replay", str(path), "--policy", policy, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        regret = json.loads(process.stdout.read())["regret"]
        _, _, usage = os.wait4(process.pid, 0)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return usage.ru_utime + usage.ru_stime, peak_bytes / 1e6, regret


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--arms", type=int, default=32)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS[:2])
    parser.add_argument("--policy", default="auto")
    options = parser.parse_args()
    print(f"{'format':<14}{'steps':>12}{'file MB':>9}{'CPU s':>8}{'peak MB':>9}{'regret':>12}")
    for suffix in options.formats:
        for steps in options.steps:
            with TemporaryDirectory() as directory:
                path = Path(directory, f"trace.{suffix}")
                # A child's peak memory includes its parent's, so the parent stays small.
                with ProcessPoolExecutor(1) as pool:
                    pool.submit(write_trace, path, steps, options.arms).result()
                seconds, peak, regret = measure_replay(path, options.policy)
                size = path.stat().st_size / 1e6
            print(
                f"{suffix:<14}{steps:>12,}{size:>9,.0f}{seconds:>8.1f}{peak:>9.0f}{regret:>12,.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
