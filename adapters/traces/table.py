"""Opening a table of any format as batches of rows. The caller interprets the columns."""

import csv
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from armful.adapters.common.options import format_option
from armful.adapters.traces.batch import Table
from armful.adapters.traces.columnar import read_frame, read_parquet
from armful.adapters.traces.delimited import read_delimited
from armful.adapters.traces.files import TraceFile, build_corrupt_file_error, open_file
from armful.adapters.traces.json_lines import read_json_lines
from armful.adapters.traces.recording import expand_patterns, format_names
from armful.engine.hosting.app import MAX_ARMS
from armful.engine.protocol.errors import ArmfulError

MAX_COLUMNS = 2 * MAX_ARMS


@contextmanager
def open_table(
    source: Any, expected_columns: Collection[str] = (), sheet: str | None = None
) -> Iterator[Table]:
    """Open `source`: a path, "-" for standard input, or a data frame.

    Any of `expected_columns` identifies the header row. `sheet` selects a workbook's sheet.
    """
    if not isinstance(source, str | os.PathLike | TraceFile):
        yield _validate_columns(read_frame(source))
        return
    with open_file(source) as file, ExitStack() as cleanup:
        if file.format == "npy":
            raise ArmfulError(f"{file.name}: an array has no column names. Use CSV or Parquet.")
        if file.format == "workbook":
            directory = cleanup.enter_context(TemporaryDirectory(prefix="armful-"))
            file = _convert_workbook(file, sheet, Path(directory, "sheet.csv"))
        try:
            if file.format == "delimited":
                yield _validate_columns(read_delimited(file, expected_columns))
            else:
                read = read_parquet if file.format == "parquet" else read_json_lines
                yield _validate_columns(read(file))
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # a system error, such as a full disk
                raise
            raise build_corrupt_file_error(file.name, error) from None


def _convert_workbook(file: TraceFile, sheet: str | None, csv_path: Path) -> TraceFile:
    """Write a sheet to `csv_path`, so that titles and blank rows are handled as in a CSV file."""
    from python_calamine import CalamineError, load_workbook

    try:
        with file.open() as stream:
            workbook = load_workbook(stream)
        names = expand_patterns(file.name, "sheet", [sheet or "*"], workbook.sheet_names)
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    except CalamineError as error:
        raise ArmfulError(
            f"{file.name}: this is an archive or a damaged workbook ({error}). Save it as CSV."
        ) from None
    tables = [each for each in sheets if each.height > 1 and each.width > 1]
    if len(tables) > 1:
        raise ArmfulError(
            f"{file.name}: the sheets {format_names([each.name for each in tables])} all hold "
            f"tables. Choose one, as with {format_option('sheet', tables[0].name)}."
        )
    rows = max(tables or sheets, key=lambda each: each.height).to_python(skip_empty_area=False)
    with csv_path.open("w", encoding="utf-8", newline="") as output:
        # A workbook stores integers as floats, and the id 7 must not become "7.0".
        csv.writer(output).writerows(
            [repr(cell).removesuffix(".0") if isinstance(cell, float) else cell for cell in row]
            for row in rows
        )
    return replace(file, path=csv_path, format="delimited")


def _validate_columns(table: Table) -> Table:
    if len(table.columns) > MAX_COLUMNS:
        raise ArmfulError(
            f"{table.name}: there are {len(table.columns):,} columns, and the limit is "
            f"{MAX_COLUMNS:,}. Give each step a row, not a column."
        )
    for name, count in Counter(table.columns).items():
        if count > 1:
            raise ArmfulError(
                f"{table.name}: {count} columns are called {name[:80]!r}. Keep one header row, "
                "with a different name for each column."
            )
    return table
