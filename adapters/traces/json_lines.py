"""Reading JSON Lines: one object a row."""

import re
from collections.abc import Iterator
from itertools import chain
from json import loads

import numpy as np
import pyarrow as pa
from pyarrow import json

from armful.adapters.traces.batch import Batch, Table
from armful.adapters.traces.cells import NumberParser, find_blanks
from armful.adapters.traces.files import TraceFile, build_encoding_error
from armful.adapters.traces.recording import normalize_name
from armful.engine.core.arrays import Ints
from armful.engine.protocol.errors import ArmfulError

_CHUNK_BYTES = 1 << 20
_NOT_FINITE = re.compile(rb":\s*(NaN|-?Infinity)(?=\s*[,}])")
_FORMAT_HINT = 'Write one object a line, with the same keys and types: {"a": 0.1, "b": 0.4}.'


def read_json_lines(file: TraceFile) -> Table:
    chunks = _parse_chunks(file)
    first = next(chunks)
    names = tuple(first.cells.schema.names)
    return Table(
        file.name, names, (_align_columns(batch, names) for batch in chain([first], chunks))
    )


def _parse_chunks(file: TraceFile) -> Iterator[Batch]:
    """Parse each chunk separately, since Arrow's stream fixes each type at the first rows."""
    parser = NumberParser()
    next_row = 1
    with file.open() as stream:
        while lines := stream.readlines(_CHUNK_BYTES):
            rows = next_row + np.flatnonzero([not line.isspace() for line in lines])
            next_row += len(lines)
            if not len(rows):
                continue
            data = b"".join(lines)
            try:
                data.decode()
                table = _parse_json(data)
            except UnicodeDecodeError:
                raise build_encoding_error(file.name) from None
            except pa.ArrowInvalid as error:
                raise _build_line_error(file.name, lines, rows, error) from None
            if len(table) != len(rows) or not table.num_columns:
                raise ArmfulError(f"{file.name}: a line is not one whole object. {_FORMAT_HINT}")
            table = table.rename_columns([normalize_name(name) for name in table.column_names])
            yield Batch(file.name, table.combine_chunks().to_batches()[0], rows, parser)


def _parse_json(data: bytes) -> pa.Table:
    options = json.ReadOptions(use_threads=False, block_size=2 * len(data))
    try:
        return json.read_json(pa.py_buffer(data), options)
    except pa.ArrowInvalid:
        # Python writes a bare NaN, which is not JSON. As null, it is reported by row and key.
        return json.read_json(pa.py_buffer(_NOT_FINITE.sub(b": null", data)), options)


def _build_line_error(source: str, lines: list[bytes], rows: Ints, error: Exception) -> ArmfulError:
    """Arrow gives the right row for a change of type, but not for bad syntax."""
    for row, line in zip(rows, (line for line in lines if not line.isspace()), strict=True):
        try:
            if isinstance(loads(line), dict):
                continue
        except (ValueError, RecursionError):
            pass
        return ArmfulError(
            f"{source}: row {row}: this is not one whole JSON object. {_FORMAT_HINT}"
        )
    reason, *index = re.split(r"\.? in row (\d+)$", str(error))
    location = f"row {rows[min(int(index[0]), len(rows) - 1)]}: " if index else ""
    return ArmfulError(f"{source}: {location}{reason[:200]}. {_FORMAT_HINT}")


def _align_columns(batch: Batch, names: tuple[str, ...]) -> Batch:
    """Return `batch` with the first rows' keys. A new key is rejected, not silently dropped."""
    present = batch.cells.schema.names
    for name in present:
        if name not in names:
            index = int(find_blanks(batch.cells[name]).argmin())
            raise batch.build_error(index, name, f"the first rows lack this key. {_FORMAT_HINT}")
    columns = [batch.cells[name] if name in present else pa.nulls(len(batch)) for name in names]
    return Batch(batch.source, pa.RecordBatch.from_arrays(columns, names), batch.rows, batch.parser)
