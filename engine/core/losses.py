"""Loss functions of a prediction and a label, shared by the live engine and replay.

Values arrive from JSON, CSV and Parquet, so a value's type must not change its loss: 1, 1.0, "1"
and True are the same class and the same number.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import fsum, isfinite
from numbers import Integral, Real
from typing import Any
from unicodedata import normalize

LossFunction = Callable[[Any, Any], float]
"""Maps (prediction, label) to a loss. Raises ValueError if either value is unsuitable."""

_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_BOOLEANS = {"true": 1, "false": 0}
_PROBABILITY_SUM_TOLERANCE = 0.05
"""Allows for probabilities that were rounded before they were stored."""


def normalize_value(value: Any, role: str = "label") -> str | int | float:
    """Return the canonical form of a scalar: a number if it denotes one, or else trimmed text.

    Raises ValueError, naming `role`, if `value` is empty, not finite or not a scalar.
    """
    if type(value) is int:  # the usual class id, for which the checks below are slow
        return value
    value = _unwrap_single_value(value)
    if isinstance(value, str):
        text = value.strip()
        if not _NUMBER_PATTERN.fullmatch(text):
            if not text:
                raise ValueError(f"the {role} is empty")
            return _BOOLEANS.get(text.lower(), normalize("NFC", text))
        with suppress(ValueError):
            return int(text)  # exact, so that class ids above 2**53 stay distinct
        return number if isfinite(number := float(text)) else text
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and isfinite(value):
        return float(value)
    raise ValueError(f"the {role} must be text or a finite number, not {value!r:.60}")


def _unwrap_single_value(value: Any) -> Any:
    """Unwrap one-item lists, since a model returns its output for one input as a batch of one."""
    while isinstance(value, (list, tuple)) and len(value) == 1:
        value = value[0]
    return value


def parse_number(value: Any, role: str) -> float:
    """Return `value` as a float. Raises ValueError, naming `role`, if it denotes no number."""
    if not isinstance(number := normalize_value(value, role), str):
        with suppress(OverflowError):
            return float(number)
    raise ValueError(f"the {role} must be a finite number, not {value!r:.60}")


def compute_zero_one_loss(prediction: Any, label: Any) -> float:
    """Return 0 if `prediction` and `label` are the same class, and 1 otherwise."""
    return float(normalize_value(prediction, "prediction") != normalize_value(label))


def compute_absolute_loss(prediction: Any, label: Any) -> float:
    """Return |prediction − label|, in the label's unit."""
    return abs(parse_number(prediction, "prediction") - parse_number(label, "label"))


def compute_squared_loss(prediction: Any, label: Any) -> float:
    """Return (prediction − label)², in the square of the label's unit."""
    error = compute_absolute_loss(prediction, label)
    return error * error


def compute_brier_loss(prediction: Any, label: Any) -> float:
    """Return the Brier score, from 0 to 1.

    `prediction` is the probability of label 1, a list of probabilities by class index, or a
    mapping from class to probability, in which an absent class has probability 0. The multiclass
    sum is halved, so that two classes score the same in all three forms.
    """
    prediction, true_class = _unwrap_single_value(prediction), normalize_value(label)
    if isinstance(prediction, Mapping):
        classes = [normalize_value(name, "predicted class") for name in prediction]
        probabilities = list(map(_parse_probability, prediction.values()))
    elif isinstance(prediction, list | tuple):
        classes = list(range(len(prediction)))
        probabilities = list(map(_parse_probability, prediction))
        if true_class not in classes:
            raise ValueError(
                f"the label must be a class index below {len(classes)}, not {label!r:.60}"
            )
    else:
        if true_class not in (0, 1):
            raise ValueError(f"the label of a single probability must be 0 or 1, not {label!r:.60}")
        return compute_squared_loss(_parse_probability(prediction), true_class)
    if (total := fsum(probabilities)) > 1 + _PROBABILITY_SUM_TOLERANCE:
        raise ValueError(f"the predicted probabilities must sum to at most 1, not {total:g}")
    errors = [p - (name == true_class) for name, p in zip(classes, probabilities, strict=True)]
    return min(1.0, (fsum(error * error for error in errors) + (true_class not in classes)) / 2)


def _parse_probability(value: Any) -> float:
    if not 0 <= (probability := parse_number(value, "prediction")) <= 1:
        raise ValueError(f"the prediction must be a probability from 0 to 1, not {value!r:.60}")
    return probability


BUILTIN_LOSSES: Mapping[str, LossFunction] = {
    "zero_one": compute_zero_one_loss,
    "absolute": compute_absolute_loss,
    "squared": compute_squared_loss,
    "brier": compute_brier_loss,
}

ERROR_EXPONENTS: Mapping[LossFunction, int] = {
    compute_absolute_loss: 1,
    compute_squared_loss: 2,
    compute_brier_loss: 2,
}
"""The losses that equal |prediction − label| ** exponent on valid numbers, for use on arrays."""


def validate_label(loss_name: str, label: Any) -> None:
    """Raise ValueError if no prediction could be scored against `label` under `loss_name`.

    A plugin's loss accepts any label here, since only the plugin knows its label type.
    """
    if loss_name in ("absolute", "squared"):
        parse_number(label, "label")
    elif loss_name in BUILTIN_LOSSES:
        normalize_value(label)
