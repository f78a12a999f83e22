from itertools import product

import numpy as np
import pytest

from armful.engine.core.losses import BUILTIN_LOSSES, validate_label

ONES = [1, 1.0, "1", "1.0", " 1 ", True, "TRUE", np.int8(1), np.float32(1), [1], [[1.0]]]


@pytest.mark.parametrize("name", BUILTIN_LOSSES)
def test_loss_does_not_depend_on_the_type_of_a_value(name):
    compute_loss = BUILTIN_LOSSES[name]
    assert {compute_loss(a, b) for a, b in product(ONES, ONES)} == {0.0}
    assert {compute_loss(a, b) for a, b in product(ONES, [0, "0.0", "false"])} == {1.0}


@pytest.mark.parametrize(
    ("name", "prediction", "label", "expected"),
    [
        ("zero_one", "café", " cafe\u0301", 0),
        ("zero_one", "cat", "dog", 1),
        ("zero_one", "nan", "nan", 0),
        ("zero_one", str(2**60), 2**60 + 1, 1),
        ("absolute", 2.5, "-1", 3.5),
        ("squared", "3", 0.5, 6.25),
        ("brier", [[0.2, 0.8]], 1, 0.04),
        ("brier", 0.8, 1, 0.04),
        ("brier", [0.2, 0.8], "1", 0.04),
        ("brier", {"0": 0.2, "1": 0.8}, 1.0, 0.04),
        ("brier", {"cat": 0.5, "dog": 0.5}, "fox", 0.75),
    ],
)
def test_loss_value(name, prediction, label, expected):
    assert BUILTIN_LOSSES[name](prediction, label) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "prediction", "label", "message"),
    [
        ("zero_one", [0.2, 0.8], 1, "prediction must be text or a finite number"),
        ("zero_one", 1, " ", "label is empty"),
        ("absolute", float("nan"), 1, "prediction must be"),
        ("absolute", 10**400, 1, "prediction must be a finite number"),
        ("squared", 1, "cat", "label must be a finite number"),
        ("brier", 1.2, 1, "probability from 0 to 1"),
        ("brier", 0.5, 2, "must be 0 or 1"),
        ("brier", [0.5, 0.5], 2, "class index below 2"),
        ("brier", [0.9, 0.9], 0, "sum to at most 1"),
    ],
)
def test_unsuitable_value_raises(name, prediction, label, message):
    with pytest.raises(ValueError, match=message):
        BUILTIN_LOSSES[name](prediction, label)


def test_label_is_validated_without_a_prediction():
    validate_label("zero_one", "cat")
    validate_label("plugin_loss", [[1, 2, 3, 4]])
    for name, label in [("absolute", "cat"), ("zero_one", None), ("brier", [1, 2])]:
        with pytest.raises(ValueError, match="label"):
            validate_label(name, label)
