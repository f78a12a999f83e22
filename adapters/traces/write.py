"""Writing a trace, a block at a time."""

import csv
import gzip
import io
from pathlib import Path
from typing import IO

import msgspec
import numpy as np

from armful.adapters.common.outputs import open_output
from armful.adapters.traces.trace import Trace
from armful.engine.core.arrays import Floats
from armful.engine.protocol.errors import ArmfulError


def write_trace(trace: Trace, out: Path | None) -> None:
    """Write `trace` to `out` in the format of its extension, or as CSV to standard output."""
    name = out.name.lower() if out else ".csv"
    if not name.endswith((".csv", ".csv.gz", ".npy")):
        raise ArmfulError(f"{out}: unknown format. End the name with .csv, .csv.gz or .npy.")
    with open_output(out) as file:
        (_write_npy if name.endswith(".npy") else _write_csv)(trace, file)


def _write_csv(trace: Trace, file: IO[bytes] | gzip.GzipFile) -> None:
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(trace.arms)
    file.write(header.getvalue().encode())
    for block in trace.iter_blocks():
        file.write(_encode_csv_rows(block))


def _encode_csv_rows(block: Floats) -> bytes:
    """Encode through JSON, which prints shortest exact floats far faster than `savetxt`."""
    integers = block.astype(np.int8)
    rows = (integers if (integers == block).all() else block).tolist()
    return msgspec.json.encode(rows)[2:-2].replace(b"],[", b"\n") + b"\n"


def _write_npy(trace: Trace, file: IO[bytes] | gzip.GzipFile) -> None:
    header = {"descr": "<f8", "fortran_order": False, "shape": (len(trace), len(trace.arms))}
    np.lib.format.write_array_header_1_0(file, header)
    for block in trace.iter_blocks():
        file.write(block.astype("<f8").tobytes())
