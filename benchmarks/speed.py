"""Armful beside its peers, through every interface, as Markdown tables.

    python -m benchmarks.speed [PART...] [--traces DIRECTORY] [--fleets DIRECTORY]

It needs the `test` and `peers` extras, Mosquitto, and a quiet machine.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    ratios,
    speed_client,
    speed_commands,
    speed_labels,
    speed_live,
    speed_replay,
    staged,
)

PARTS = {
    "replay": speed_replay.measure_synthetic_traces,
    "staged": lambda _: staged.measure_ratios(),
    "serve": speed_live.measure_throughput,
    "latency": speed_live.measure_latency,
    "client": speed_client.measure_client_speed,
    "labels": lambda _: speed_labels.measure_label_intake(),
    "import": speed_client.measure_import_speed,
    "commands": speed_commands.measure_commands,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of: traces, fleets, {', '.join(PARTS)}"
    )
    parser.add_argument("--traces", type=Path, help="a directory of real CSV traces")
    parser.add_argument("--fleets", type=Path, help="a directory of real Parquet fleet traces")
    options = parser.parse_args()
    parts = {}
    if options.traces:
        parts["traces"] = lambda _: speed_replay.measure_real_traces(options.traces)
    if options.fleets:
        parts["fleets"] = lambda _: speed_replay.measure_fleet_traces(options.fleets)
    parts |= PARTS
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part {unknown.pop()!r}; `traces` and `fleets` need their options")
    print(ratios.HEADER)
    for name in options.parts or parts:
        if name == "commands":
            print(f"\n{speed_commands.HEADER}")
        with tempfile.TemporaryDirectory() as directory:
            for line in parts[name](Path(directory)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
