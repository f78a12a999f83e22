"""A table's rows, a batch at a time, with errors that locate a bad cell."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from math import isnan
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from armful.adapters.common.options import format_option
from armful.adapters.traces import cells
from armful.adapters.traces.cells import Mask, NumberParser
from armful.adapters.traces.scale import Scale, build_cell_error
from armful.engine.core.arrays import Floats, Ints
from armful.engine.protocol.errors import ArmfulError

NAMELESS_INDEX = "(no name)"
"""The column name of an index that has none."""


@dataclass(frozen=True)
class Batch:
    source: str
    cells: pa.RecordBatch
    rows: Ints
    """Each row's number as its user sees it: a file's line, or a data frame's position."""
    parser: NumberParser

    def __len__(self) -> int:
        return len(self.rows)

    def get_head(self, count: int) -> "Batch":
        """Return the first `count` rows as a sample. Parsing them does not affect `parser`."""
        return Batch(self.source, self.cells[:count], self.rows[:count], copy(self.parser))

    def filter_rows(self, mask: Mask) -> "Batch":
        if mask.all():
            return self
        return replace(self, cells=cells.filter_rows(self.cells, mask), rows=self.rows[mask])

    def build_error(self, index: int, column: str, problem: str) -> ArmfulError:
        """Return an error about the cell of `column` in this batch's row `index`."""
        return build_cell_error(self.source, int(self.rows[index]), column, problem)

    def get_texts(self, column: str) -> list[str]:
        """Return the trimmed text of each cell, which is "" for an empty one."""
        codes, texts = cells.encode_texts(self.cells[column])
        return [texts[code] for code in codes.tolist()]

    def encode_column(self, column: str) -> tuple[Ints, list[str]]:
        """Return each cell's index into the distinct texts. An empty cell is rejected."""
        codes, texts = cells.encode_texts(self.cells[column])
        if "" in texts:
            index = int((codes == texts.index("")).argmax())
            raise self.build_error(
                index, column, "the cell is empty. Fill it in, or remove the row."
            )
        return codes, texts

    def encode_values(self, column: str) -> tuple[Ints, list[Any]]:
        """Return each cell's index into a list of Python values, as a loss function takes them."""
        array = self.cells[column]
        if pa.types.is_nested(array.type):
            values = array.to_pylist(maps_as_pydicts="lossy")
            if pa.types.is_struct(array.type):  # a struct has every key of every row
                values = [row and {k: v for k, v in row.items() if v is not None} for row in values]
            return np.arange(len(self)), values
        if pa.types.is_floating(array.type):
            numbers, codes = np.unique(self.parser.parse(array), return_inverse=True)
            return codes, [None if isnan(number) else number for number in numbers.tolist()]
        codes, texts = cells.encode_texts(array)
        return codes, list(map(self._parse_value, texts))

    def _parse_value(self, text: str) -> Any:
        if text.startswith(("[", "{")):
            with suppress(ValueError, RecursionError):
                return msgspec.json.decode(text)
        is_decimal = self.parser.decimal_commas and cells.is_number(text)
        return text.replace(",", ".") if is_decimal else text

    def parse_numbers_or_nan(self, columns: Sequence[str]) -> Floats:
        """Return a matrix with a column per name, and NaN for each cell that is not a number."""
        selected = self.cells.select(columns).columns
        if all(column.type == pa.string() for column in selected):
            by_column = self.parser.parse(pa.concat_arrays(selected))  # one call, however wide
        else:
            by_column = np.concatenate([self.parser.parse(column) for column in selected])
        return by_column.reshape(len(columns), len(self)).T

    def parse_numbers(self, columns: Sequence[str]) -> Floats:
        """As `parse_numbers_or_nan`, but the first cell that is not a finite number is rejected."""
        values = self.parse_numbers_or_nan(columns)
        finite = np.isfinite(values)
        if not finite.all():
            index, column = map(int, np.argwhere(~finite)[0])
            name = columns[column]
            raise self.build_error(
                index,
                name,
                _describe_bad_number(
                    self.get_texts(name)[index], name, cells.is_text(self.cells[name])
                ),
            )
        return values

    def parse_losses(self, columns: Sequence[str], scale: Scale) -> Floats:
        """As `parse_numbers`, but checked against the declared range and scaled onto 0 to 1."""
        values = self.parse_numbers(columns)
        if self.parser.has_percentages and scale.high > 10:
            raise ArmfulError(
                f"{self.source}: a cell such as 25% is read as 0.25, which does not suit a range "
                f"up to {scale.high:g}. Remove {format_option('loss_range')}."
            )
        scale.check_range(values, self.source, self.rows, columns)
        return scale.to_losses(values)


@dataclass(frozen=True)
class Table:
    name: str
    """The name that messages use."""
    columns: tuple[str, ...]
    """Trimmed and distinct."""
    batches: Iterator[Batch]
    """Can be iterated once. No batch is empty, and blank rows are left out."""
    index: frozenset[str] = field(default_factory=frozenset)
    """The columns that pandas marked as its index."""


def _describe_bad_number(text: str, column: str, is_text: bool) -> str:
    fix = f"remove the row, or leave the column out with {format_option('ignore', [column])}."
    if not text:
        cause = "the cell is empty" if is_text else "the value is NaN, null or missing"
        return f"{cause}. Fill it in, {fix}"
    if "," in text and cells.is_number(text):
        return (
            f"the comma in {text!r} may mark decimals or thousands. Write all numbers with the "
            "same decimal mark and no thousands separator."
        )
    return f"{text[:40]!r} is not a finite number. Write one such as 0.25, {fix}"
