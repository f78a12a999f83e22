"""Label intake: each item is validated by itself, and the valid ones are stored together."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from armful.adapters.operations.errors import TooLargeError
from armful.adapters.operations.records import LabelBatchResult, LabelResult, LabelStatus
from armful.engine.core.losses import parse_number, validate_label
from armful.engine.hosting.app import HostingApp
from armful.engine.ports import Label, Store
from armful.engine.protocol.errors import format_suggestion
from armful.engine.protocol.messages import MAX_PREDICTION_ID_LENGTH

MAX_BATCH_SIZE = 10_000
MAX_LABEL_BYTES = 64 << 10

_REASONS: dict[LabelStatus, str] = {
    "conflict": "A different label is stored for this prediction, and it stands.",
    "expired": "The prediction is older than the app's label_timeout.",
}


async def submit_labels(
    store: Store, name: str, app: HostingApp, former_arms: Collection[str], items: Sequence[Any]
) -> LabelBatchResult:
    """Store the valid `items` durably for the app `name`, and return a result for every item.

    `former_arms` have left the config, and may still be named in `losses`.
    """
    if len(items) > MAX_BATCH_SIZE:
        raise TooLargeError(
            f"A batch may hold at most {MAX_BATCH_SIZE:,} labels, not {len(items):,}. Split it."
        )
    labels, results, valid_results = [], [], []
    for item in items:
        result = LabelResult(None, "invalid")
        try:
            result.prediction_id = prediction_id = _parse_prediction_id(item)
            labels.append(_parse_label(prediction_id, item, app, former_arms))
            valid_results.append(result)
        except ValueError as error:
            reason = str(error).encode(errors="replace").decode()
            result.reason = f"{reason[:1].upper()}{reason[1:]}{'' if reason[-1] in '.?' else '.'}"
        results.append(result)
    now = time.time()
    outcomes = await store.submit_labels(name, labels, now, now + app.label_timeout)
    for result, outcome in zip(valid_results, outcomes, strict=True):
        result.status, result.reason = outcome, _REASONS.get(outcome, "")
    return LabelBatchResult(Counter([result.status for result in results]), results)


def _parse_prediction_id(item: Any) -> str:
    if type(item) is not dict:
        raise ValueError("an item must be an object with prediction_id and label")
    prediction_id = item.get("prediction_id")
    if type(prediction_id) is int:
        prediction_id = str(prediction_id)
    if type(prediction_id) is not str or not 0 < len(prediction_id) <= MAX_PREDICTION_ID_LENGTH:
        raise ValueError(
            f"the prediction_id must be text of 1 to {MAX_PREDICTION_ID_LENGTH} characters, "
            f"not {prediction_id!r:.60}"
        )
    prediction_id.encode()  # a lone surrogate raises UnicodeEncodeError, which is a ValueError
    return prediction_id


def _parse_label(
    prediction_id: str, item: dict[str, Any], app: HostingApp, former_arms: Collection[str]
) -> Label:
    label, losses, loss = item.get("label"), item.get("losses"), item.get("loss")
    if (label is None) + (losses is None) + (loss is None) != 2:
        raise ValueError("an item needs exactly one of label, losses and loss")
    if label is not None:
        _validate_label(label, app.loss)
        return Label(prediction_id, label)
    if loss is not None:
        return Label(prediction_id, loss=_parse_loss(loss, "loss", app))
    if type(losses) is not dict or not losses:
        raise ValueError("the losses must be an object with a loss for each scored arm")
    for arm in losses:
        if arm not in app.arms_by_name and arm not in former_arms:
            hint = format_suggestion(arm[:256], list(app.arms_by_name)[:20])
            raise ValueError(f"the app has no arm {arm!r:.60}. {hint}")
    parsed = {arm: _parse_loss(losses[arm], f"loss of {arm!r}", app) for arm in sorted(losses)}
    return Label(prediction_id, losses=parsed)


def _validate_label(label: Any, loss_name: str | None) -> None:
    if loss_name is None:
        raise ValueError(
            'the app has no loss function. Set loss = "zero_one" or another in its config, or '
            "send losses in place of label"
        )
    validate_label(loss_name, label)
    try:
        size = len(msgspec.msgpack.encode(label))
    except (OverflowError, RecursionError, TypeError) as error:
        raise ValueError(f"the label cannot be stored: {error}") from None
    if size > MAX_LABEL_BYTES:
        raise ValueError(f"a label may hold at most {MAX_LABEL_BYTES:,} bytes, not {size:,}")


def _parse_loss(value: Any, role: str, app: HostingApp) -> float:
    loss, (low, high) = parse_number(value, role), app.loss_range
    if not low <= loss <= high:
        raise ValueError(f"the {role} is {loss:g}, outside loss_range [{low:g}, {high:g}]")
    return loss
