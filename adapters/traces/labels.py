"""Streaming a label file as the items that the label API takes."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import isnan
from typing import Any

import msgspec
import numpy as np

from armful.adapters.common.options import format_option
from armful.adapters.traces.batch import Batch
from armful.adapters.traces.files import TraceFile, open_file
from armful.adapters.traces.recording import expand_patterns, format_names
from armful.adapters.traces.roles import find_columns
from armful.adapters.traces.table import open_table
from armful.engine.protocol.errors import ArmfulError

_ARM_LOSS_COLUMN = re.compile(r"loss(?:es)?\.(.+)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class LabelBatch:
    rows: list[int]
    """Each item's row number in the file, counted from 1."""
    items: list[Any]
    """Dicts of `prediction_id` and `label`, `loss` or `losses`. They are not validated, so that
    the caller can reject a bad row and apply the rest. A line that is not JSON stays text."""


def read_label_batches(
    source: str | os.PathLike[str],
    *,
    batch_size: int = 1000,
    id_column: str | None = None,
    label_column: str | None = None,
    sheet: str | None = None,
) -> Iterator[LabelBatch]:
    """Yield the rows of `source`, a path or "-", in batches of at most `batch_size`.

    `id_column` and `label_column` name columns that are not called prediction_id and label.
    `sheet` selects a workbook's sheet. Raises ArmfulError if the file itself is unreadable.
    """
    with open_file(source) as file:
        if file.format == "json":
            rows = _read_json_rows(file, id_column or "prediction_id", label_column or "label")
        else:
            rows = _read_table_rows(file, id_column, label_column, sheet)
        while batch := list(islice(rows, batch_size)):
            yield LabelBatch([row for row, _ in batch], [item for _, item in batch])


def _read_json_rows(file: TraceFile, id_key: str, label_key: str) -> Iterator[tuple[int, Any]]:
    """Decode line by line, since Arrow needs one type per key and converts ids that are dates."""
    keys = {label_key: "label", "loss": "loss", "losses": "losses"}
    decode = msgspec.json.Decoder(dict).decode
    with file.open() as stream:
        for row, line in enumerate(stream, 1):
            if not (line := line.removeprefix(b"\xef\xbb\xbf").strip()):
                continue
            try:
                record = decode(line)
            except (ValueError, RecursionError):
                yield row, line[:200].decode(errors="replace")
                continue
            item = {
                field: record[key] for key, field in keys.items() if record.get(key) is not None
            }
            prediction_id = record.get(id_key)
            item["prediction_id"] = (
                str(prediction_id) if type(prediction_id) is int else prediction_id
            )
            yield row, item


def _read_table_rows(
    file: TraceFile, id_column: str | None, label_column: str | None, sheet: str | None
) -> Iterator[tuple[int, Any]]:
    with open_table(file, [id_column or "prediction_id"], sheet) as table:
        names = table.columns
        expand_patterns(file.name, "column", filter(None, [id_column, label_column]), names)
        ids = [id_column] if id_column else find_columns(names, "prediction_id")
        exact_labels = [name for name in names if name.casefold() == "label"]
        labels = [label_column] if label_column else exact_labels or find_columns(names, "label")
        fields = {name.casefold(): name for name in names if name.casefold() in ("loss", "losses")}
        arms = {match[1]: name for name in names if (match := _ARM_LOSS_COLUMN.fullmatch(name))}
        for role, found in (("id", ids), ("label", labels)):
            if len(found) > 1 or not (found or (role == "label" and (fields or arms))):
                raise ArmfulError(
                    f"{file.name}: a label file has a column prediction_id, and a column label, "
                    f"loss, or loss.ARM for each arm. Name the {role} column with "
                    f"{format_option(f'{role}_column')}, among {format_names(found or names)}."
                )
        if labels:
            fields = {"label": labels[0]} if label_column else {"label": labels[0], **fields}
        for batch in table.batches:
            items: list[dict[str, Any]] = [
                {"prediction_id": id_} for id_ in batch.get_texts(ids[0])
            ]
            for field, column in fields.items():
                for index, value in _iterate_values(batch, column, field == "loss"):
                    items[index][field] = value
            for arm, column in () if label_column else arms.items():
                for index, value in _iterate_values(batch, column, True):
                    items[index].setdefault("losses", {})[arm] = value
            yield from zip(batch.rows.tolist(), items, strict=True)


def _iterate_values(batch: Batch, column: str, is_loss: bool) -> Iterator[tuple[int, Any]]:
    """Yield (index, value) for each cell that is not empty. A loss is a float if it parses."""
    codes, distinct = batch.encode_values(column)
    numbers = batch.parse_numbers_or_nan([column])[:, 0] if is_loss else np.full(len(batch), np.nan)
    for index, (code, number) in enumerate(zip(codes.tolist(), numbers.tolist(), strict=True)):
        if (value := distinct[code] if isnan(number) else number) not in ("", None):
            yield index, value
