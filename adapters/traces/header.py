"""Finding a delimited file's separator and its header, from its first lines."""

import csv
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from armful.adapters.traces.cells import is_number
from armful.engine.protocol.errors import ArmfulError

# In order of preference: a comma beside another separator is more likely a decimal mark.
_SEPARATORS = "\t;|,"


@dataclass(frozen=True)
class Header:
    separator: str
    names: list[str]
    """One for each cell of a row, and "" where there is none."""
    line: int


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    line: int

    @cached_property
    def filled(self) -> set[int]:
        return {index for index, cell in enumerate(self.cells) if cell}

    @cached_property
    def numeric(self) -> set[int]:
        return {index for index, cell in enumerate(self.cells) if is_number(cell)}


def find_header(lines: list[str], source: str, expected_columns: Collection[str]) -> Header:
    """Return the header in `lines`. A row that has any of `expected_columns` is the header."""
    rows_by_separator = {mark: rows for mark in _SEPARATORS if (rows := _split_rows(lines, mark))}
    if not rows_by_separator:
        raise ArmfulError(
            f"{source}: the file is empty, or not a table. A trace has a header and a row a step."
        )
    separator = max(
        rows_by_separator, key=lambda separator: _score_separator(rows_by_separator[separator])
    )
    rows = rows_by_separator[separator]
    # With a single column, a comma is assumed, so that a stray one is reported.
    if _get_width(rows) == 1 and "," in rows_by_separator:
        separator, rows = ",", rows_by_separator[","]
    named = (row for row in rows if len(row.filled) > 1 and {*row.cells} & {*expected_columns})
    header = next(named, None) or _find_header_row(rows, source)
    names = header.cells[: max(header.filled) + 1]
    names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
    return Header(separator, names + [""] * (_get_width(rows) - len(names)), header.line)


def _split_rows(lines: list[str], separator: str) -> list[_Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = (_Row([cell.strip() for cell in cells], reader.line_num) for cells in reader)
    try:
        return [row for row in rows if any(row.cells)]
    except csv.Error:  # the wrong separator makes a wide row exceed the field size limit
        return []


def _get_data_rows(rows: list[_Row]) -> list[_Row]:
    """Return the second half of `rows`, which is below any title or header."""
    return rows[len(rows) // 2 :]


def _get_width(rows: list[_Row]) -> int:
    return Counter(len(row.cells) for row in _get_data_rows(rows)).most_common(1)[0][0]


def _score_separator(rows: list[_Row]) -> tuple[bool, float]:
    """Return a sort key: the right separator splits the rows, and yields the most numbers."""
    body = _get_data_rows(rows)
    return _get_width(rows) > 1, sum(len(row.numeric) for row in body) / len(body)


def _find_header_row(rows: list[_Row], source: str) -> _Row:
    """Return the row that names the columns, below any title and above the first row of data."""
    used = set().union(*(row.filled for row in _get_data_rows(rows)))
    numeric = set().union(*(row.numeric for row in _get_data_rows(rows)))
    data = next((row for row in rows if row.numeric and row.filled & numeric <= row.numeric), None)
    above = [row for row in rows if data is None or row.line < data.line]
    # An index, which comes first, needs no name.
    full = [row for row in above if max(used - row.filled, default=-1) < min(row.filled)]
    text_rows = [row for row in full if not row.numeric]
    if text_rows and data:
        # Of adjacent rows take the first, so that the others fail as data and are not dropped.
        lines = {row.line for row in text_rows}
        return next(row for row in reversed(text_rows) if row.line - 1 not in lines)
    if full:
        return full[0]
    if above and len(above[-1].filled) > 1:
        return above[-1]
    first = data or rows[0]
    numbers = [first.cells[index] for index in first.numeric]
    if all(map(str.isdigit, numbers)) and len(set(numbers)) == len(numbers):
        return first  # as pandas names the columns of an array
    raise ArmfulError(
        f"{source}: row {first.line} holds numbers, and no row above it names every column. "
        "Add a header of arm names."
    )
