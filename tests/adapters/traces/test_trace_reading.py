"""Every form of a trace gives the clean one's losses, or a message that names the cause."""

import gzip
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from armful import ArmfulError
from armful.adapters.traces.read import read_recording, read_trace
from armful.adapters.traces.table import open_table
from tests.harness.experiments import to_workbook

ARMS = ("tiny", "day cam", "café")
LOSSES = np.random.default_rng(0).random((12, 3)).round(3)
FRAME = pd.DataFrame(LOSSES, columns=ARMS)
TIMES = pd.date_range("2024-01-28", periods=12, freq="D")
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)
LONG = FRAME.reset_index(names="step").melt("step", var_name="arm", value_name="loss")


def to_csv_text(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n", **options})


def prepend_column(name, values):
    return to_csv_text(pd.concat([pd.Series(values, name=name), FRAME], axis=1))


def assert_clean(trace):
    assert trace.arms == ARMS
    assert np.array_equal(trace.losses[:], LOSSES)


EQUIVALENT_FILES = {
    "clean": CLEAN,
    "percentages": to_csv_text(FRAME.map("{:.1%}".format)),
    "German percentages": to_csv_text(FRAME.map("{:.1%}".format), sep=";")
    .replace(".", ",")
    .replace("%", " %"),
    "summary columns": to_csv_text(
        FRAME.assign(Average=LOSSES.mean(1).round(2), Best=LOSSES.min(1))
    ),
    "dates with the day first": prepend_column("day", TIMES.strftime("%d/%m/%Y")),
    "dates with the month first": prepend_column("day", TIMES.strftime("%m/%d/%Y")),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "tabs": to_csv_text(FRAME, sep="\t"),
    "decimal commas": to_csv_text(FRAME, sep=";", decimal=","),
    "quoted decimal commas": to_csv_text(FRAME, decimal=","),
    "tabs and decimal commas": to_csv_text(FRAME, sep="\t", decimal=","),
    "all quoted": to_csv_text(FRAME, quoting=1),
    "spaces": CLEAN.replace(",", " , ").replace("\n", " \n "),
    "title": "Losses, March\n" + CLEAN,
    "title as wide as the table": "Losses, by model, for March\n\n" + CLEAN,
    "padded title": "Losses,,\nRows,12,\n,,\n" + CLEAN,
    "sep line": "sep=;\n" + to_csv_text(FRAME, sep=";"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,\n , \n", 3) + ",,\n" * 80,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "no-break space": CLEAN.replace(" ", "\xa0"),
    "numpy's header": "# " + CLEAN,
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "pandas index": to_csv_text(FRAME, index=True),
    "pandas index write_file twice": prepend_column("Unnamed: 0", range(12)),
    "step": prepend_column("Step", range(1, 13)),
    "counter under any name": prepend_column("picture", range(100, 112)),
    "timestamp": prepend_column("timestamp", TIMES),
    "dates under any name": prepend_column("Datum", TIMES.strftime("%d.%m.%Y")),
    "unix time under any name": prepend_column("when", 1.7e9 + np.arange(12) // 2),
    "time inside the range": prepend_column("time", np.arange(12) / 100),
    "text column": prepend_column("weather", ["sun; dry", "rain,\nheavy"] * 6),
    "everything": "\ufeffLosses;;;;\r\n;;;;\r\n"
    + to_csv_text(
        FRAME.assign(date=TIMES), sep=";", decimal=",", index=True, lineterminator="\r\n"
    ),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "windows-1252, gzip": gzip.compress(CLEAN.encode("cp1252")),
    "utf-16 json lines": FRAME.to_json(orient="records", lines=True).encode("utf-16"),
    "workbook": to_workbook({"Notes": pd.DataFrame({"by": ["me"]}), "Data": FRAME.assign(t=TIMES)}),
    "gzip": gzip.compress(CLEAN.encode()),
    "json lines": FRAME.to_json(orient="records", lines=True),
    "json lines, untidy": "\ufeff"
    + FRAME.astype(str).to_json(orient="records", lines=True).replace("\n", "\r\n\r\n"),
    "json lines, gzip": gzip.compress(FRAME.to_json(orient="records", lines=True).encode()),
    "parquet": FRAME.to_parquet(),
    "parquet, gzip": gzip.compress(FRAME.to_parquet()),
    "parquet with an index": FRAME.set_index(np.linspace(1, 0, 12)).to_parquet(),
    "parquet with a named index": FRAME.set_index(pd.Index(LOSSES[:, 0], name="k")).to_parquet(),
    "parquet with times": FRAME.assign(a=TIMES - TIMES[0], b=TIMES.to_period("Y")).to_parquet(),
    "long": to_csv_text(LONG),
    "long, steps descending": to_csv_text(LONG.sort_values("step", ascending=False, kind="stable")),
    "long, by time": to_csv_text(
        LONG.assign(step=TIMES[LONG.step]).rename(columns={"step": "date"})
    ),
    "long, by text": to_csv_text(LONG.assign(step="img" + LONG.step.astype(str))),
    "long, other names": to_csv_text(LONG.set_axis(["Step", "Model", "Error"], axis=1), index=True),
    "long, decimal commas": to_csv_text(LONG, sep=";", decimal=","),
    "long, json lines": LONG.to_json(orient="records", lines=True),
    "long, parquet": LONG.astype({"arm": "category"}).to_parquet(),
}


@pytest.mark.parametrize("form", EQUIVALENT_FILES)
def test_a_file_gives_the_clean_losses(form, write_file):
    assert_clean(read_trace(write_file(EQUIVALENT_FILES[form])))


@pytest.mark.parametrize(
    "source",
    [FRAME, FRAME.set_index(TIMES), LONG, LONG.set_index(["step", "arm"]), pa.table(FRAME)],
)
def test_a_data_frame_gives_the_clean_losses(source):
    assert_clean(read_trace(source))


def test_string_view_columns_are_read():
    views = pa.array(LONG.arm).cast(pa.string_view())
    for arms in (views, views.dictionary_encode()):
        table = pa.table({"step": LONG.step, "arm": arms, "loss": LONG.loss})
        assert np.array_equal(read_trace(table, arms=ARMS[1:]).losses, LOSSES[:, 1:])


REJECTED_FILES = {
    "": "empty",
    "a,b\n": "no steps",
    "a,b": "no steps",
    "0.1,0.2\n0.3,0.4\n": "row 1 holds numbers.*header",
    "a,a\n0.1,0.2\n": "2 columns are called 'a'",
    "a,,c\n0.1,0.2,0.3\n": "row 2 .* column 2, which has no name",
    "a,b\n0,1,0,2\n0,3,0,4\n": "no name.*semicolons",
    "a,b\n0.1,0.2\n0.3,\n": "row 3, column 'b': the cell is empty",
    "Title\n\na,b\n0.1,0.2\n\n   \n,\n0.3,NaN\n": "row 8, column 'b': 'NaN'",
    "a,b\n0.1,0.2\n0.3\n0.1,0.2\n0.1,0.2\n": "row 3 has 1 cell.*column 'b'",
    "a,b\n0.1,0.2\n1.5,0.2\n": "row 3, column 'a': 1.5 is outside .*loss_range=",
    "a,b\n0.1,n/a\n0.3,n/a\n": "row 2, column 'b': 'n/a'",
    "a,b\n0.1,93 ms\n0.3,91 ms\n": "row 2, column 'b': '93 ms'",
    "a,b\nbad,0.2\n0.3,0.4\n0.1,0.1\n": "row 2, column 'a': 'bad'",
    "a,b\nms,s\n0.3,0.4\n0.1,0.1\n": "row 2, column 'a': 'ms'",
    "a,b\n0.1,0.2\n\na,b\n0.3,0.4\n0.1,0.1\n": "row 4, column 'a'",
    'a,b\n"1,234",5\n"2,000",7\n': "decimals or thousands",
    'a,note\n0.1,x\n0.2,"y\n0.3,z\n': "row 3, column 'note'.*never closed",
    "a;b\n0,5;1.234\n": "same decimal mark",
    "time,a\n0.03,0.1\n0.01,0.2\n": "'time' could be an arm",
    "date,a\nMon,0.1\nTue,0.3\nMean,0.2\n": "row 4.*summary",
    "date,a\n2024-01-02,0.1\n2024-01-01,0.3\n": "newest row is first",
    prepend_column("day", TIMES[::-1].strftime("%m/%d/%Y")): "newest row is first",
    prepend_column("day", TIMES[::-1].strftime("%d.%m.%Y %I:%M %p")): "newest row is first",
    FRAME.set_index(TIMES[::-1]).to_csv(): "newest row is first",
    "date,arm,loss\n13/1/2024,a,0\n12/1/2024,a,0\n11/1/2024,a,0\n": "newest row is first",
    prepend_column("date", TIMES) + ",0.5,0.5,0.5\n": "row 14.*summary",
    FRAME.to_csv() + "Mittelwert,0.5,0.5,0.5\n": "row 14.*summary",
    FRAME.T.to_csv(): "Transpose",
    "a accuracy,b accuracy\n0.1,0.2\n": "column 'a accuracy'.*rewards=True",
    "cam,step,a\nx,0,0.1\ny,0,0.3\n": "device_column='cam'",
    "step,a\n0,0.1\n0,0.3\n": "row 3, column 'step'.*device_column",
    "step,arm,loss\n0,a,0.1\n0,b,0.2\n1,a,0.3\n": "row 4.*no loss for arm 'b'",
    "step,arm,loss\n0,a,0.1\n0,b,0.2\n0,a,0.3\n": "row 4.*'a' already has a loss",
    "step,arm,loss\n0,a,0.1\n0,,0.2\n": "row 3, column 'arm': the cell is empty",
    "date,arm,loss\n2024-01-01,a,0\n2024-01-02,a,0\nlater,a,0\n": "row 4, column 'date'",
    "arm,loss\na,0.1\nb,0.2\n": "no step column",
    "step,net,loss\n0,a,0.1\n0,b,0.2\n": "arm_column='net'",
    '{"a": 0.1, "b": 0.2}\n\n{"a": 0.1}\n': "row 3, column 'b': .*missing",
    '{"a": 0.1, "b": 0.2}\n{"a": NaN, "b": 0.2}\n': "row 2, column 'a': the value is NaN",
    '{"a": 0.1}\n{"a": 0.2}\n{"a": 0.3,,}\n{"a": 0.4}\n': "row 3: ",
    '{"a": 0.1}\n{"a": 0.2}\n{"a": 0.': "row 3: ",
    '{"a": 0.1}\n\n{"a": 0.2}\n{"a": "n/a"}\n': "row 4: .*/a",
    '{"losses": {"a": 0.1}}\n': "column 'losses'",
    '[{"a": 0.1}]': "JSON Lines",
    CLEAN.encode("utf-32-be"): "UTF-8",
    b"a,\x81\n0,1\n": "UTF-8",
    b"PK\x03\x04sheet": "workbook",
    gzip.compress(CLEAN.encode())[:-20]: "damaged",
    FRAME.to_parquet()[:-20]: "damaged",
    b"\x93NUMPY\x01\x00junk": "numpy.save",
    ",".join(f"a{i}" for i in range(5000)) + "\n" + "0," * 4999 + "0": "over 4096 arms",
    ",".join(f"a{i}" for i in range(50_000)) + "\n" + "0," * 49_999 + "0": "50,000 columns",
}


@pytest.mark.parametrize(
    ("content", "cause"), REJECTED_FILES.items(), ids=range(len(REJECTED_FILES))
)
def test_a_bad_file_is_rejected_with_its_name_row_and_column(content, cause, write_file):
    with pytest.raises(ArmfulError, match=f"trace.csv: .*{cause}"):
        read_trace(write_file(content))


def test_rows_keep_their_numbers_across_blocks(write_file):
    lines = ["a,b", *["0.125000000,0.250000000", "  ", "", "0.125000000,0.250000000"] * 60_000]
    with pytest.raises(ArmfulError, match=f"row {len(lines) + 1}, column 'b'"):
        read_trace(write_file("\n".join([*lines, "0.5,oops"])))


def test_a_json_key_that_appears_late_is_not_dropped(write_file):
    lines = ['{"a": 0, "b": 1}'] * 70_000 + ['{"a": 0.5, "b": 1, "c": 0.2}']
    assert read_trace(write_file("\n".join(lines[:-1]) + '\n{"b": 1, "a": 0.5}')).totals[0] == 0.5
    with pytest.raises(ArmfulError, match="row 70001, column 'c'"):
        read_trace(write_file("\n".join(lines)))


@pytest.mark.parametrize(
    ("content", "arms"),
    [
        ("n,s,t\n0.3,0.1,0\n0.2,0.4,1\n0.5,0.4,0\n", ("n", "s", "t")),
        (",0,1\n0,0.3,0.1\n1,0.2,0.4\n", ("0", "1")),
        ("a,b\n0,1\n1,0\n", ("a", "b")),
        ("a_wrong,b_wrong\nTrue,False\nFalse,False\n", ("a_wrong", "b_wrong")),
        ("x,y,z\n0,1,0\n1,0,0\n", ("x", "y", "z")),
        ("a_dice_loss,brier_score\n0.1,0.2\n", ("a_dice_loss", "brier_score")),
        ("a_latency,b_latency\n0.1,0.2\n", ("a_latency", "b_latency")),
        ("half_precision,full_precision\n0.1,0.2\n", ("half_precision", "full_precision")),
        ("only\n0.5\n", ("only",)),
        ('"a;1","b,2"\n0.5,0.1\n', ("a;1", "b,2")),
        ("day,night\n" + "".join(f"0.{i},0.{9 - i}\n" for i in range(10)), ("day", "night")),
    ],
)
def test_unusual_but_valid_arms_are_kept(content, arms, write_file):
    assert read_trace(write_file(content)).arms == arms


def test_an_index_inside_a_wide_range_is_not_an_arm(write_file):
    shuffled = np.random.default_rng(1).permutation(12)
    for content in (prepend_column("index", shuffled), prepend_column("t", range(12))):
        assert read_trace(write_file(content), loss_range=(0, 100)).arms == ARMS


def test_excluded_columns_and_arms_are_noted(write_file):
    assert "'weather'" in read_recording(write_file(EQUIVALENT_FILES["text column"])).notes[1]
    assert "'tiny'" in read_recording(LONG, arms=ARMS[1:]).notes[1]


@pytest.mark.parametrize("source", [FRAME, LONG])
def test_arms_are_chosen_by_name(source):
    assert np.array_equal(read_trace(source, arms=["café", "tiny"]).losses, LOSSES[:, [2, 0]])
    with pytest.raises(ArmfulError, match=r"'tinny'\. Did you mean 'tiny'"):
        read_trace(source, arms=["tinny"])


def test_a_range_scales_as_the_engine_does(write_file):
    values = LOSSES * 7.3 - 2
    path = write_file(to_csv_text(pd.DataFrame(values, columns=ARMS)))
    for source in (path, values):
        assert np.array_equal(read_trace(source, loss_range=(-2, 5.3)).losses, (values + 2) / 7.3)


def test_rewards_are_converted_to_losses():
    assert np.array_equal(read_trace(FRAME, rewards=True).losses, 1 - LOSSES)
    named = read_recording(LONG.rename(columns={"loss": "accuracy"}))
    assert np.array_equal(named.traces[""].losses, 1 - LOSSES)
    assert "rewards" in named.notes[0]


def test_arrays_and_npy_files_are_read_and_validated(tmp_path, small_memory_limit):
    np.save(tmp_path / "t.npy", np.asfortranarray(LOSSES))
    for source in (LOSSES, LOSSES.tolist(), tmp_path / "t.npy"):
        assert_clean(pickle.loads(pickle.dumps(read_trace(source, arms=ARMS))))
        assert read_trace(source, ignore=["1"]).arms == ("0", "2")
    for bad, cause in [
        (LOSSES[0], "shape"),
        (LOSSES[:0], "no steps"),
        (np.where(LOSSES[10, 2] == LOSSES, np.nan, LOSSES), "row 10, column '2'"),
        (np.ma.masked_equal(LOSSES, LOSSES[10, 2]), "row 10, column '2'"),
        ([[0.1], [0.1, 0.2]], "differ in length"),
        (None, "a path, an array or a data frame"),
    ]:
        with pytest.raises(ArmfulError, match=cause):
            read_trace(bad)


def test_a_pickled_array_is_never_loaded(tmp_path):
    np.save(tmp_path / "t.npy", np.array([[{}]], object), allow_pickle=True)
    with pytest.raises(ArmfulError, match="not a whole array of numbers"):
        read_trace(tmp_path / "t.npy")


@pytest.mark.parametrize("spilled", [False, True])
@pytest.mark.parametrize("shape", ["wide", "long"])
def test_a_fleet_is_split_by_device(shape, spilled, write_file, request):
    if spilled:
        request.getfixturevalue("small_memory_limit")
    devices = np.array(["007", "b", "007", "c", "007", "b"] * 2)
    fleet = FRAME.assign(device=devices, step=FRAME.groupby(devices).cumcount())
    if shape == "long":
        fleet = fleet.melt(["device", "step"], var_name="arm", value_name="loss")
    path = write_file(to_csv_text(fleet))
    traces = read_recording(path).traces
    assert list(traces) == ["007", "b", "c"]
    for device, trace in traces.items():
        assert np.array_equal(trace.losses[:], LOSSES[devices == device])
        assert np.array_equal(trace.losses[1:99], read_trace(path, device=device).losses[1:])
    with pytest.raises(ArmfulError, match="several devices"):
        read_trace(path)
    with pytest.raises(ArmfulError, match=r"no device '07'\. Did you mean '007'"):
        read_trace(path, device="07")


def test_a_long_trace_is_spilled_and_cleaned_up(
    write_file, small_memory_limit, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    trace = read_trace(write_file(CLEAN))
    assert len(list(tmp_path.glob("armful-*"))) == 1
    assert_clean(pickle.loads(pickle.dumps(trace)))
    assert_clean(trace)
    del trace
    assert not list(tmp_path.glob("armful-*"))


@pytest.mark.parametrize("form", ["clean", "parquet", "json lines"])
def test_a_file_name_is_not_interpreted(form, write_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file("other\n0.5\n", "a1.gz")
    for name in ("a[1]*.gz", "~", "s3:x", "it's; --.csv"):
        write_file(EQUIVALENT_FILES[form], name)
        assert_clean(read_trace(Path(name)))


def test_the_table_layer_gives_text_and_numbers(write_file):
    rows = [{"action": " tiny ", "loss": 0.5}, {"action": None, "loss": 1}]
    for content in (to_csv_text(pd.DataFrame(rows)), "\n".join(map(json.dumps, rows))):
        with open_table(write_file(content)) as table:
            (batch,) = table.batches
        assert table.columns == ("action", "loss")
        assert batch.get_texts("action") == ["tiny", ""]
        assert batch.parse_numbers(["loss"]).tolist() == [[0.5], [1.0]]


def test_a_file_named_for_accuracy_needs_rewards(write_file):
    path = write_file(CLEAN, "model accuracy.csv")
    with pytest.raises(ArmfulError, match=r"file's name.*rewards=True"):
        read_trace(path)
    assert np.allclose(read_trace(path, rewards=True).losses[:], 1 - LOSSES)


def test_percentages_are_not_scaled_twice(write_file):
    with pytest.raises(ArmfulError, match="Remove `loss_range`"):
        read_trace(write_file("a,b\n10%,20%\n"), loss_range=(0, 100))


def test_a_model_called_mean_is_an_arm():
    assert read_trace(FRAME.assign(mean=LOSSES[::-1, 0])).arms == (*ARMS, "mean")


def test_a_frames_nameless_index_is_checked():
    assert_clean(read_trace(FRAME.set_index(TIMES)))
    with pytest.raises(ArmfulError, match="newest row is first"):
        read_trace(FRAME.set_index(TIMES[::-1]))
    with pytest.raises(ArmfulError, match="summary"):
        read_trace(pd.concat([FRAME, FRAME.agg(["mean"])]))
