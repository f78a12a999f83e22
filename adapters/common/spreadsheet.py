"""Writing CSV that is safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable, Sequence
from typing import TextIO

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers stay numbers and None is an empty cell. Open `file` with `newline=""`."""
    writer = csv.writer(file)
    writer.writerow(map(_escape_formula, header))
    writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would otherwise run as a formula."""
    if isinstance(cell, str) and (
        cell.lstrip().startswith(_FORMULA_PREFIXES) or cell.startswith(("\t", "\r"))
    ):
        return f"'{cell}"
    return cell
