"""A doubtful table is rejected, and the option that the message names gives the right losses."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

from armful import ArmfulError
from armful.adapters.common.options import format_option, name_cli_options
from armful.adapters.traces.read import read_recording, read_trace
from armful.engine.core.losses import BUILTIN_LOSSES
from tests.harness.experiments import to_workbook

RNG = np.random.default_rng(0)
ERRORS = (RNG.random((60, 2)) < [0.3, 0.1]).astype(int)
WIDE = pd.DataFrame(ERRORS, columns=["small", "large"])
LABELS = RNG.integers(0, 3, 60)
PREDICTIONS = (WIDE.add(LABELS, axis=0) % 3).assign(y_true=LABELS)
QUESTIONS = [f"q{index}" for index in range(60)]
ZERO_ONE = {"label_column": "y_true", "loss": "zero_one"}


def to_long(frame, value_name, step="step", arm="model", keep=()):
    return frame.assign(**{step: range(60)}).melt(
        [step, *keep], var_name=arm, value_name=value_name
    )


DOUBTFUL_TABLES = {
    "booleans": ((WIDE == 0).assign(prompt=QUESTIONS), {"rewards": True}),
    "correctness": (1 - WIDE, {"rewards": True}),
    "dice": ((1 - WIDE).add_suffix("_dice"), {"rewards": True}),
    "f1": ((1 - WIDE).add_prefix("F1 "), {"rewards": True}),
    "scores that are losses": (WIDE.add_suffix("Score"), {"rewards": False}),
    "long score": (to_long(1 - WIDE, "score"), {"rewards": True}),
    "long metric": (to_long(1 - WIDE, "value").assign(metric="accuracy"), {"rewards": True}),
    "costs": (WIDE.join((WIDE / 99).add_suffix("|total_cost")), {"ignore": ["*_cost"]}),
    "losses and scores": (
        WIDE.add_suffix("_loss").join((1 - WIDE).add_suffix("_acc")),
        {"ignore": ["*_acc"]},
    ),
    "latency": (WIDE.assign(latency=0.2), {"ignore": ["latency"]}),
    "text label beside losses": (WIDE.assign(label="cat"), {"ignore": ["label"]}),
    "label": (PREDICTIONS, ZERO_ONE),
    "text label": (PREDICTIONS.map(["cat", "dog", "fox"].__getitem__), ZERO_ONE),
    "long label": (to_long(PREDICTIONS, "prediction", keep=["y_true"]), ZERO_ONE),
    "long step": (to_long(WIDE, "loss", step="image"), {"step_column": "image"}),
    "long arm": (to_long(WIDE, "loss", arm="net"), {"arm_column": "net"}),
    "long loss": (to_long(WIDE, "miss"), {"loss_column": "miss"}),
}


@pytest.mark.parametrize("name", DOUBTFUL_TABLES)
def test_suggested_option_settles_a_doubtful_table(name, write_file):
    frame, options = DOUBTFUL_TABLES[name]
    for source in (frame, write_file(frame.to_csv(index=False))):
        with pytest.raises(ArmfulError) as raised:
            read_trace(source)
        assert "--" not in str(raised.value)
        assert all(f"{key}={value!r}" in str(raised.value) for key, value in options.items())
        assert np.array_equal(read_trace(source, **options).losses, ERRORS)


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (WIDE.join(WIDE.add_suffix("__MIN")).join(WIDE.add_suffix("__MAX")), {}),
        (WIDE.assign(answer=["Paris", "1945", "blue"] * 20), {}),
        (WIDE.assign(question_id=LABELS % 2), {}),
        (WIDE.assign(small_cost=0.1, other=0.5), {"arms": ["s*l", "la?ge"]}),
        (to_long(WIDE.assign(other=0), "loss").iloc[::-1], {"arms": ["sm*", "l*"]}),
        (to_long(1 - WIDE, "correct", step="question_id"), {}),
        (PREDICTIONS.assign(prompt=QUESTIONS, id=range(60)), {"loss": "zero_one"}),
        (PREDICTIONS.astype({"small": float, "y_true": str}), ZERO_ONE),
    ],
)
def test_unambiguous_table_is_read(frame, options, write_file):
    for source in (
        frame,
        write_file(frame.to_csv(index=False)),
        write_file(to_workbook({"a": frame}), "b"),
    ):
        trace = read_trace(source, **options)
        assert trace.arms == ("small", "large")
        assert np.array_equal(trace.losses, ERRORS)


@pytest.mark.parametrize("loss", BUILTIN_LOSSES)
def test_losses_equal_those_of_the_live_loss_function(loss, write_file):
    predictions = RNG.integers(0, 2, (60, 2)) if loss == "zero_one" else RNG.random((60, 2))
    frame = pd.DataFrame(predictions, columns=["a", "b"]).assign(y_true=LABELS % 2)
    expected = [
        [BUILTIN_LOSSES[loss](row[arm], row["y_true"]) for arm in "ab"] for row in frame.iloc
    ]
    for source in (frame, write_file(frame.to_csv(sep=";", decimal=","))):
        assert np.array_equal(read_trace(source, loss=loss).losses, expected)


def test_predictions_of_a_rising_label_are_not_taken_for_counters():
    steps = np.arange(20)
    table = {"id": steps, "y": steps * 3, "a": steps * 3 + 1, "b": steps * 3}
    assert read_trace(table, loss="absolute").totals.tolist() == [20, 0]


def test_multiclass_probabilities_are_scored(write_file):
    frame = pd.DataFrame({"a": [[0.5, 0.5, 0.0]] * 2, "b": [[0.0, 0.0, 1.0]] * 2, "label": [0, 2]})
    for source in (frame, write_file(frame.to_csv(index=False))):
        assert read_trace(source, loss="brier").losses.tolist() == [[0.25, 1], [0.75, 0]]


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (PREDICTIONS, {"label_column": "y_true"}, "loss='zero_one'"),
        (WIDE, {"loss": "zero_one"}, "`label_column`"),
        (PREDICTIONS, {"loss": "zero-one"}, "Did you mean 'zero_one'"),
        (PREDICTIONS, {"loss": "brier"}, "must be"),
        (PREDICTIONS, {"loss": "absolute"}, "the loss 2.0 is outside .*loss_range"),
        ((WIDE / 2).assign(label=LABELS % 2), {"loss": "zero_one"}, "loss='brier'"),
        (PREDICTIONS.assign(y_true=[0, 1, None] * 20), ZERO_ONE, "row 2, column 'y_true'"),
        (WIDE.add_prefix("pred_").assign(y_true=0, rain=0), ZERO_ONE, r"ignore=\['rain'\]"),
        (WIDE.assign(a_acc=1, a_loss=0), {"rewards": True}, r"ignore=\['a_loss'\]"),
        (pd.DataFrame({"y_true": "cat", "a": ["cat", "Cat."]}), ZERO_ONE, "row 1.*one class"),
        (WIDE, {"ignore": ["x*"]}, r"no column 'x\*'"),
        (WIDE, {"device_column": "smal"}, "Did you mean 'small'"),
        (pd.DataFrame({"a.feedback": ["x"], "a.loss": [0]}), {}, "staged trace.*replay_staged"),
        (pd.DataFrame({"step": range(4), "model": list("abab"), "loss": 0}), {}, "production log"),
        (pd.DataFrame({"a": [0.1, None], "b": [None, 0.2]}), {}, "production log"),
    ],
)
def test_unreadable_table_is_rejected_with_its_cause(frame, options, message):
    with pytest.raises(ArmfulError, match=message):
        read_trace(frame, **options)


def test_workbook_with_two_tables_needs_a_sheet(write_file):
    path = write_file(to_workbook({"old": WIDE / 2, "new": WIDE}))
    with pytest.raises(ArmfulError, match="sheet='old'"):
        read_trace(path)
    assert np.array_equal(read_trace(path, sheet="new").losses, ERRORS)


def test_short_utf8_text_is_not_decoded_as_windows_1252(write_file):
    assert read_trace(write_file("a,b,c\n0.1,0.4,0.1\n".replace("c", "€"))).arms[2] == "€"


def test_suggested_flag_is_safe_to_paste_into_a_shell():
    with name_cli_options():
        option = format_option("ignore", ["*|cost", "$(x)'"])
    assert shlex.split(option) == ["--ignore", "*|cost", "--ignore", "$(x)'"]


def test_summary_names_what_was_read():
    frame = PREDICTIONS.assign(device=["a", "b"] * 30, context=["day", "night", ""] * 20)
    summary = read_recording(frame, **ZERO_ONE).notes[0]
    assert re.fullmatch(
        r"Read 2 arms \('small', 'large'\), 2 devices .*, 2 contexts .*, 60 steps; "
        r"zero_one loss .* against 'y_true': lower is better\.",
        summary,
    )
