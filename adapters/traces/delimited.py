"""Reading CSV and other delimited text, with every cell as text."""

import atexit
import os
import time
from collections.abc import Collection, Iterator
from io import TextIOWrapper
from itertools import islice
from weakref import WeakSet

import numpy as np
import pyarrow as pa
from pyarrow import csv

from armful.adapters.traces import cells
from armful.adapters.traces.batch import NAMELESS_INDEX, Batch, Table
from armful.adapters.traces.cells import NumberParser
from armful.adapters.traces.files import TraceFile, build_encoding_error
from armful.adapters.traces.header import Header, find_header
from armful.adapters.traces.recording import normalize_name
from armful.engine.protocol.errors import ArmfulError

MAX_LINE_BYTES = 1 << 20
_HEAD_LINE_COUNT = 60

_arrow_callbacks: WeakSet[object] = WeakSet()


@atexit.register
def _wait_for_arrow_callbacks() -> None:
    """Arrow may drop a callback on its own thread, which aborts a Python that is shutting down."""
    deadline = time.monotonic() + 0.5
    while _arrow_callbacks and time.monotonic() < deadline:
        time.sleep(0.001)


def read_delimited(file: TraceFile, expected_columns: Collection[str] = ()) -> Table:
    header = find_header(_read_first_lines(file), file.name, expected_columns)
    first, *rest = header.names
    names = tuple(normalize_name(name) for name in (first or NAMELESS_INDEX, *rest) if name)
    return Table(file.name, names, _iterate_batches(file, header, names))


def _read_first_lines(file: TraceFile) -> list[str]:
    try:
        with TextIOWrapper(file.open(), "utf-8-sig") as text:
            lines = list(islice(iter(lambda: text.readline(MAX_LINE_BYTES), ""), _HEAD_LINE_COUNT))
    except UnicodeDecodeError:
        raise build_encoding_error(file.name) from None
    if any(len(line) == MAX_LINE_BYTES for line in lines):
        raise _build_long_row_error(file)
    return lines


def _build_long_row_error(file: TraceFile) -> ArmfulError:
    return ArmfulError(
        f"{file.name}: a row is longer than {MAX_LINE_BYTES >> 20} MB. Look for a quote that "
        "is never closed, and put each step on its own line."
    )


def _iterate_batches(file: TraceFile, header: Header, names: tuple[str, ...]) -> Iterator[Batch]:
    named = [index for index, name in enumerate(header.names) if name]
    # Nameless columns before the first name are an index. Any others must be empty.
    nameless = [index for index, name in enumerate(header.names) if not name and index > named[0]]
    kept = sorted({0, *named})
    parser = NumberParser(decimal_commas=header.separator == ";")
    for batch in _parse_blocks(file, header, parser):
        batch = _drop_blank_rows(batch)
        _reject_open_quote(batch, header)
        for index in nameless:
            if not (blank := cells.find_blanks(batch.cells[index])).all():
                raise ArmfulError(
                    f"{file.name}: row {batch.rows[blank.argmin()]} has a value in column "
                    f"{index + 1}, which has no name. Name it in the header, or remove it. Decimal "
                    "commas need semicolons between the cells."
                )
        if len(batch):
            yield Batch(
                file.name, batch.cells.select(kept).rename_columns(names), batch.rows, parser
            )


def _parse_blocks(file: TraceFile, header: Header, parser: NumberParser) -> Iterator[Batch]:
    """Yield every row below the header, with its row number in the file."""
    skipped: list[int] = []
    ragged_rows: list[csv.InvalidRow] = []

    def handle_invalid_row(row: csv.InvalidRow) -> str:
        if row.text.replace(header.separator, "").strip():
            ragged_rows.append(row)
            return "error"
        skipped.append(row.number)
        return "skip"

    _arrow_callbacks.add(handle_invalid_row)
    positions = [str(index) for index in range(len(header.names))]
    next_row = header.line + 1
    # An open file, since Arrow would guess from a name the compression and the file system.
    with pa.OSFile(os.fsencode(file.path.absolute())) as raw:
        try:
            for block in csv.open_csv(
                pa.CompressedInputStream(raw, "gzip") if file.is_gzipped else raw,
                csv.ReadOptions(
                    use_threads=False,  # with threads, Arrow does not know a bad row's number
                    block_size=MAX_LINE_BYTES,
                    skip_rows=header.line,
                    column_names=positions,
                ),
                csv.ParseOptions(
                    delimiter=header.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=handle_invalid_row,
                ),
                csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
            ):
                rows = np.arange(next_row, next_row + len(block) + len(skipped))
                rows = rows[~np.isin(rows, skipped)][: len(block)]
                next_row = int(rows[-1]) + 1 if len(rows) else next_row
                skipped[:] = [row for row in skipped if row >= next_row]
                yield Batch(file.name, block, rows, parser)
        except pa.ArrowInvalid as error:
            if ragged_rows:
                raise _build_row_width_error(file, header, ragged_rows[0]) from None
            if "UTF8" in str(error):
                raise build_encoding_error(file.name) from None
            if "straddl" in str(error):
                raise _build_long_row_error(file) from None
            if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
                raise


def _build_row_width_error(file: TraceFile, header: Header, row: csv.InvalidRow) -> ArmfulError:
    missing_column = next(filter(None, header.names[row.actual_columns :]), None)
    consequence = f", so column {missing_column!r} has no value" if missing_column else ""
    return ArmfulError(
        f"{file.name}: row {row.number} has {row.actual_columns} cell(s) where the table has "
        f"{row.expected_columns}{consequence}. "
        f"Correct or remove the row: {row.text[:60]!r}"
    )


def _reject_open_quote(batch: Batch, header: Header) -> None:
    """Arrow lets a quote that is never closed take the rest of the file into one last cell."""
    if len(batch):
        _, _, later_lines = batch.cells.columns[-1][-1].as_py().partition("\n")
        whole_rows = later_lines.count(header.separator) >= len(header.names) - 1
        if whole_rows and later_lines.endswith("\n"):
            raise batch.build_error(
                -1, header.names[-1], "a quote is never closed. Close or remove it."
            )


def _drop_blank_rows(batch: Batch) -> Batch:
    blank = np.ones(len(batch), np.bool_)
    for index in range(batch.cells.num_columns):
        blank &= cells.find_blanks(batch.cells[index])
        if not blank.any():
            break
    return batch.filter_rows(~blank)
