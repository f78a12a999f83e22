"""Turning Arrow columns into NumPy numbers and category codes.

Nothing here calls `pa.array`, `pa.scalar` or `to_numpy`: each imports pandas where that is
installed, which takes longer than a short replay.
"""

import re
from contextlib import suppress
from math import nan
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from armful.adapters.traces.recording import normalize_name
from armful.engine.core.arrays import Floats, Ints

Mask = NDArray[np.bool_]

DATE = re.compile(r"\d+[-/.:]\d+[-/.:]\d|\d:\d\d|\d{4}-\d\d|\d+[ -][^\W\d]{3,}\.?[ -]\d|\d, \d{4}")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+|\s?%)?")
_THOUSANDS_PATTERN = r"^[+-]?[1-9]\d{0,2}(,\d{3})+$"
_BOOLEANS = {"true": 1.0, "false": 0.0}


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in _BOOLEANS


def is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_time(column: pa.Array) -> bool:
    """Return whether `column` holds times, durations or periods, which may cast to numbers."""
    is_period = getattr(column.type, "extension_name", "") == "pandas.period"
    return is_period or bool(pa.types.is_temporal(column.type))


def cast_to_text(column: pa.Array) -> pa.Array:
    if is_text(column):
        return column
    try:
        return column.cast(pa.large_string())
    except pa.ArrowException:  # lists, structs and bytes, which are only ever shown in a message
        return pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], "str")


def encode_texts(column: pa.Array) -> tuple[Ints, list[str]]:
    """Return each cell's index into the distinct texts, which are in order of first appearance."""
    encoded = cast_to_text(column).dictionary_encode(null_encoding="encode")
    known: dict[str, int] = {}
    merged = [
        known.setdefault(normalize_name(text or ""), len(known))
        for text in encoded.dictionary.to_pylist()
    ]
    return np.array(merged, np.int64)[_view_buffer(encoded.indices, np.int32)], list(known)


def find_blanks(column: pa.Array) -> Mask:
    if not is_text(column):
        return _to_mask(column.is_null())
    empty: Mask = _view_buffer(pc.binary_length(column).cast(pa.int64()), np.int64) == 0
    return empty | _to_mask(pc.or_kleene(column.is_null(), pc.utf8_is_space(column)))


def filter_rows(cells: pa.RecordBatch, mask: Mask) -> pa.RecordBatch:
    bits = pa.py_buffer(np.packbits(mask, bitorder="little"))
    return cells.filter(pa.Array.from_buffers(pa.bool_(), len(mask), [None, bits]))


def parse_times(column: pa.Array) -> Floats | None:
    """Return the microseconds of a column of times or ISO dates, or None for any other."""
    if pa.types.is_duration(column.type) or pa.types.is_time64(column.type):
        return _to_floats(column.cast(pa.int64()))
    if is_text(column):
        column = pc.utf8_trim_whitespace(column)
    elif not pa.types.is_temporal(column.type):
        return None
    for zone in (None, "UTC"):
        with suppress(pa.ArrowException):
            return _to_floats(column.cast(pa.timestamp("ns", zone)).cast(pa.int64())) / 1000
    return None


class NumberParser:
    """Reads one table's numbers, and tracks the table's number format."""

    def __init__(self, decimal_commas: bool = False) -> None:
        self.decimal_commas = decimal_commas
        self.has_percentages = False
        self._needs_cleaning = False

    def parse(self, column: pa.Array) -> Floats:
        """Return the numbers of `column`, with NaN for each cell that is ambiguous or not one."""
        data_type = column.type
        if (
            pa.types.is_floating(data_type)
            or pa.types.is_integer(data_type)
            or pa.types.is_boolean(data_type)
        ):
            return _to_floats(column)
        text = cast_to_text(column)
        if not self._needs_cleaning:  # a cast that fails is slow, so it is not tried on every batch
            with suppress(pa.ArrowInvalid):
                return _to_floats(text)
            self._needs_cleaning = True
        text = pc.utf8_trim(text, ' \t\xa0"')
        if self._has_decimal_commas(text):
            text = pc.replace_substring(text, ",", ".")
        if pc.ends_with(text, "%").true_count:
            text = pc.replace_substring_regex(text, r"^([-+]?[\d.]+)\p{Zs}?%$", r"\1e-2")
            self.has_percentages = True
        with suppress(pa.ArrowInvalid):
            _to_floats(text[:16])
            return _to_floats(text)
        codes, texts = encode_texts(text)
        return np.array([_parse_number(text) for text in texts], np.float64)[codes]

    def _has_decimal_commas(self, text: pa.Array) -> bool:
        """1,234 is a decimal only beside a cell such as 0,5, and never beside 0.5."""
        commas = pc.match_substring(text, ",")
        if not commas.true_count or pc.match_substring(text, ".").true_count:
            return False
        if not self.decimal_commas:
            ambiguous = pc.match_substring_regex(text, _THOUSANDS_PATTERN)
            self.decimal_commas = ambiguous.true_count < commas.true_count
        return self.decimal_commas


def _parse_number(text: str) -> float:
    if "," not in text and "%" not in text and _NUMBER.fullmatch(text):
        return float(text)
    return _BOOLEANS.get(text.lower(), nan)


def _to_floats(column: pa.Array) -> Floats:
    values = _view_buffer(column.cast(pa.float64(), safe=False), np.float64)
    return np.where(_to_mask(column.is_null()), nan, values) if column.null_count else values


def _to_mask(column: pa.Array) -> Mask:
    return _view_buffer(column.cast(pa.uint8()), np.bool_)


def _view_buffer(column: pa.Array, dtype: type[np.generic]) -> NDArray[Any]:
    return np.frombuffer(column.buffers()[1] or b"", dtype, column.offset + len(column))[
        column.offset :
    ]
