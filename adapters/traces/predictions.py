"""Scoring a table's predictions against its labels, with the live engine's loss functions."""

from collections.abc import Sequence
from contextlib import suppress
from unicodedata import normalize

import numpy as np

from armful.adapters.common.options import format_option
from armful.adapters.traces.batch import Batch
from armful.adapters.traces.roles import has_role
from armful.engine.core.arrays import Floats, Ints
from armful.engine.core.losses import (
    ERROR_EXPONENTS,
    LossFunction,
    compute_brier_loss,
    compute_zero_one_loss,
    normalize_value,
)
from armful.engine.protocol.errors import ArmfulError


def compute_losses(
    batch: Batch, columns: Sequence[str], label_column: str, loss_function: LossFunction
) -> Floats:
    """Return the unscaled loss of each prediction in `columns`, with a row for each row."""
    if loss_function in ERROR_EXPONENTS:
        values = batch.parse_numbers_or_nan([label_column, *columns])
        is_binary = np.isin(values[:, 0], (0, 1)).all() and 0 <= values.min() <= values.max() <= 1
        # Otherwise the function itself reports the bad value, or scores a multiclass prediction.
        if np.isfinite(values).all() and (is_binary or loss_function is not compute_brier_loss):
            losses: Floats = np.abs(values[:, 1:] - values[:, :1]) ** ERROR_EXPONENTS[loss_function]
            return losses
    if loss_function is compute_zero_one_loss:
        with suppress(ValueError):  # the loop below locates the bad value
            return _compare_classes(batch, columns, label_column)
    label_codes, labels = batch.encode_values(label_column)
    losses = np.empty((len(batch), len(columns)))
    for column_index, column in enumerate(columns):
        codes, predictions = batch.encode_values(column)
        pairs = codes * len(labels) + label_codes
        _, first_rows, inverse = np.unique(pairs, return_index=True, return_inverse=True)
        pair_losses = np.empty(len(first_rows))
        for pair in first_rows.argsort().tolist():
            row = first_rows[pair]
            prediction, label = predictions[codes[row]], labels[label_codes[row]]
            try:
                pair_losses[pair] = loss_function(prediction, label)
            except ValueError as error:
                cause = label_column if str(error).startswith("the label") else column
                raise batch.build_error(
                    row, cause, f"{error}. Correct or remove the row."
                ) from None
        losses[:, column_index] = pair_losses[inverse]
    return losses


def _compare_classes(batch: Batch, columns: Sequence[str], label_column: str) -> Floats:
    """Return `compute_zero_one_loss` of each cell, by normalizing each distinct value once."""
    ids: dict[object, int] = {}

    def encode_classes(column: str) -> Ints:
        codes, values = batch.encode_values(column)
        keys = [(key, _fold_spelling(key)) for key in map(normalize_value, values)]
        return np.array([[ids.setdefault(k, len(ids)) for k in pair] for pair in keys])[codes].T

    labels, losses = encode_classes(label_column), np.empty((len(batch), len(columns)))
    for index, column in enumerate(columns):
        losses[:, index], is_spelled_differently = encode_classes(column) != labels
        if (is_misspelled := losses[:, index] > is_spelled_differently).any():
            row = int(is_misspelled.argmax())
            prediction, label = (batch.get_texts(name)[row] for name in (column, label_column))
            problem = f"{prediction!r:.40} and its label {label!r:.40} seem to be one class."
            raise batch.build_error(row, column, f"{problem} Spell each class one way.")
    return losses


def _fold_spelling(key: str | float) -> str | float:
    """Fold "Cat." to "cat". Single letters, such as "a" and "A", are distinct classes."""
    is_word = isinstance(key, str) and len(key) > 1
    return normalize("NFKC", str(key)).casefold().rstrip(".") if is_word else key


def holds_predictions(sample: Batch, column: str, label: str, loss_function: LossFunction) -> bool:
    """Return whether `column` holds values of the label's kind, and not an input or an id."""
    values = sample.encode_values(column)[1]
    if loss_function is compute_zero_one_loss:
        classes, predicted = _to_classes(sample.encode_values(label)[1]), _to_classes(values)
        fractions = [x for x in predicted if isinstance(x, float) and 0 < x < 1]
        if fractions and classes <= {0, 1} and not has_role(column, "resource"):
            raise ArmfulError(
                f"{sample.source}: column {column!r} holds probabilities such as {fractions[0]:g}, "
                f"which never equal a label. Use {format_option('loss', 'brier')}, or "
                f"{format_option('ignore', [column])}."
            )
        return bool(classes & predicted) or has_role(column, "prediction")
    labels = sample.encode_values(label)[1]
    for value in values[:20]:
        with suppress(ValueError):
            loss_function(value, labels[0])
            return True
    return (
        has_role(column, "prediction") or not np.isnan(sample.parse_numbers_or_nan([column])).all()
    )


def _to_classes(values: Sequence[object]) -> set[str | float]:
    classes = set()
    for value in values:
        with suppress(ValueError):
            classes.add(normalize_value(value))
    return classes
