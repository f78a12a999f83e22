"""A label file of any format gives the items of the label API."""

import pandas as pd
import pytest

from armful import ArmfulError
from armful.adapters.traces.labels import read_label_batches
from tests.harness.experiments import to_workbook

FRAME = pd.DataFrame({"prediction_id": ["007", "1e3", "2026-01-01"], "label": ["cat", "café", "x"]})
CSV = FRAME.to_csv(index=False)


def read_items(path, **options):
    return [item for batch in read_label_batches(path, **options) for item in batch.items]


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "Labels, March\n" + CSV.replace("\n", "\n\n"),
        CSV.replace("prediction_id", "Prediction ID").replace(",", ";").encode("cp1252"),
        "\ufeff" + FRAME.to_json(orient="records", lines=True),
        FRAME.to_parquet(),
        to_workbook({"labels": FRAME}),
    ],
    ids=range(6),
)
def test_ids_stay_text(content, write_file):
    assert read_items(write_file(content)) == FRAME.to_dict("records")


def test_losses_are_read_by_arm(write_file):
    losses = [{"a": 0.5, "b": 1.0}, {"a": 0.25}]
    expected = [{"prediction_id": str(i), "losses": each} for i, each in enumerate(losses)]
    frame = pd.DataFrame({"prediction_id": [0, 1], "losses": losses})
    for content in (
        "prediction_id;loss.a;loss.b\n0;0,5;1\n1;0,25;\n",
        frame.to_parquet(),
        frame.to_json(orient="records", lines=True),
    ):
        assert read_items(write_file(content)) == expected


def test_bad_rows_are_passed_on_with_their_row_numbers(write_file):
    path = write_file("prediction_id,loss\na,0.5\n\nb,high\n,1\n")
    first, second = read_label_batches(path, batch_size=2)
    assert (first.rows, second.rows) == ([2, 4], [5])
    assert [item["loss"] for item in first.items] == [0.5, "high"]
    path = write_file(
        '{"prediction_id": 1, "label": 0}\n{"oops\n{"prediction_id": "b", "label": "x"}'
    )
    assert read_items(path) == [
        {"prediction_id": "1", "label": 0},
        '{"oops',
        {"prediction_id": "b", "label": "x"},
    ]


def test_columns_can_be_named(write_file):
    path = write_file("frame,verdict\n01,cat\n")
    with pytest.raises(ArmfulError, match="id_column"):
        read_items(path)
    with pytest.raises(ArmfulError, match="label_column"):
        read_items(path, id_column="frame")
    items = read_items(path, id_column="frame", label_column="verdict")
    assert items == [{"prediction_id": "01", "label": "cat"}]
