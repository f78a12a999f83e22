"""Reading tables whose columns have types: Parquet files and data frames."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from armful.adapters.traces.batch import NAMELESS_INDEX, Batch, Table
from armful.adapters.traces.cells import NumberParser
from armful.adapters.traces.files import TraceFile
from armful.adapters.traces.recording import normalize_name
from armful.engine.protocol.errors import ArmfulError

_BATCH_CELLS = 1 << 19
_NAMELESS_INDEX = re.compile(r"__index_level_\d+__|")


def read_parquet(file: TraceFile) -> Table:
    from pyarrow.parquet import ParquetFile

    # Unbuffered, or pre-buffered, Arrow holds a whole row group, which may be the whole file.
    parquet = ParquetFile(
        pa.OSFile(os.fsencode(file.path.absolute())), buffer_size=1 << 16, pre_buffer=False
    )
    schema = parquet.schema_arrow
    blocks = parquet.iter_batches(_get_batch_row_count(schema), use_threads=False)
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return _build_table(
        file.name, schema, blocks, [name for name in index if isinstance(name, str)], 1
    )


def read_frame(frame: Any) -> Table:
    """Read a pandas frame, a dict of columns, or anything else that Arrow can, such as Polars."""
    index: list[str] = []
    try:
        if hasattr(frame, "iloc"):
            index = [name for name in frame.index.names if name and name not in frame.columns]
            columns = [(name, frame.index.get_level_values(name)) for name in index]
            if frame.index.names == [None] and frame.index.dtype.kind in "MO":
                columns.append((NAMELESS_INDEX, frame.index))  # dates or labels are validated
            columns += frame.items()
            table = pa.table(
                [_convert_pandas_column(values) for _, values in columns],
                [str(name) for name, _ in columns],
            )
        else:
            table = pa.table(frame)
    except (TypeError, ValueError, AttributeError) as error:
        raise ArmfulError(
            f"A trace is a path, an array or a data frame, and this {type(frame).__name__} "
            f"cannot be read as one: {error}"
        ) from None
    blocks = table.to_batches(_get_batch_row_count(table.schema))
    return _build_table("data frame", table.schema, blocks, map(str, index), 0)


def _convert_pandas_column(values: Any) -> pa.Array:
    try:
        return pa.array(values)
    except pa.ArrowException:  # mixed types: as text, the bad cell can be reported
        return pa.array(values.astype(str))


def _cast_string_views(column: pa.Array) -> pa.Array:
    """Cast string views, as Polars uses, to strings, since Arrow cannot filter views."""
    if pa.types.is_dictionary(column.type):
        return _cast_string_views(column.dictionary).take(column.indices)
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def _get_batch_row_count(schema: pa.Schema) -> int:
    return _BATCH_CELLS // max(8, len(schema)) + 1


def _build_table(
    source: str,
    schema: pa.Schema,
    blocks: Iterable[pa.RecordBatch],
    index_columns: Iterable[str],
    first_row: int,
) -> Table:
    all_names = [normalize_name(name) for name in schema.names]
    if nameless := next(filter(_NAMELESS_INDEX.fullmatch, all_names), None):
        all_names[all_names.index(nameless)] = NAMELESS_INDEX
    named = [index for index, name in enumerate(all_names) if not _NAMELESS_INDEX.fullmatch(name)]
    names = tuple(all_names[index] for index in named)

    def iterate_batches() -> Iterator[Batch]:
        parser, row = NumberParser(), first_row
        for block in filter(len, blocks):
            rows = np.arange(row, row + len(block))
            row += len(block)
            columns = [_cast_string_views(block[at]) for at in named]
            yield Batch(source, pa.RecordBatch.from_arrays(columns, names), rows, parser)

    return Table(source, names, iterate_batches(), frozenset(map(normalize_name, index_columns)))
