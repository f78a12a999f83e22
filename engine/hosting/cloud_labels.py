"""Stored predictions, and the losses that their labels give."""

from collections.abc import Iterator, Sequence
from math import isnan
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from armful.engine.core.buckets import BUCKET_SECONDS
from armful.engine.core.losses import LossFunction
from armful.engine.metrics import Stratum
from armful.engine.ports import Label, MatchedLabel
from armful.engine.protocol.messages import HostingEvent


class PredictedStep(Struct, array_like=True, gc=False):
    """What a label needs to know of its step. Stored by position: append new fields only."""

    time: float
    epoch: str
    decision: int
    origin: str | None
    offset: int | None
    context: str | None
    served: str
    lease_start: int | None
    stratum: Stratum | None


class LabelledStep(Struct, omit_defaults=True, gc=False):
    """One item of a `label` log entry."""

    step: PredictedStep
    losses: dict[str, float] = {}
    """In the units of `loss_range`. Empty if the label gave no loss."""
    problem: str = ""
    """Why the label gave no loss, or how its losses were adjusted."""

    def get_run_key(self) -> tuple[str, int, float, int | None]:
        """Return a key that is equal for steps that can be recorded together."""
        step = self.step
        return step.epoch, step.decision, step.time // BUCKET_SECONDS, step.lease_start

    def build_event(self) -> HostingEvent:
        """Return the event that the device would have sent, had it known the label."""
        step = self.step
        return HostingEvent(
            seq=0,
            decision=step.decision,
            epoch=step.epoch,
            origin=step.origin,
            offset=step.offset,
            context=step.context,
            served=step.served,
            losses=self.losses,
        )


_decode_record = msgspec.msgpack.Decoder(tuple[PredictedStep, dict[str, Any]]).decode
decode_labelled_steps = msgspec.json.Decoder(list[LabelledStep]).decode


def encode_prediction(step: PredictedStep, predictions: dict[str, Any]) -> bytes:
    """Return the `record` of a `PendingPrediction`."""
    return msgspec.msgpack.encode((step, predictions))


class LabelBatch:
    """One device's matched labels, on their way to a `label` log entry."""

    def __init__(self, matched_labels: Sequence[MatchedLabel]) -> None:
        self.prediction_ids = [matched.label.prediction_id for matched in matched_labels]
        self._items = [(*_decode_record(each.record), each.label) for each in matched_labels]
        self.pairs = [
            (prediction, label.label)
            for _, predictions, label in self._items
            if label.label is not UNSET
            for prediction in predictions.values()
        ]
        """The (prediction, label) pairs whose losses `encode_entry` needs."""

    def encode_entry(
        self, results: Sequence[float | str], loss_range: tuple[float, float]
    ) -> bytes:
        """Return the entry's payload, given a loss or an error message for each of `pairs`."""
        remaining_results = iter(results)
        return msgspec.json.encode(
            [_label_step(*item, remaining_results, loss_range) for item in self._items]
        )


def compute_losses(function: LossFunction, pairs: Sequence[tuple[Any, Any]]) -> list[float | str]:
    """Return the loss of each (prediction, label) pair, or the reason why it has none."""
    results: list[float | str] = []
    for prediction, label in pairs:
        try:
            results.append(function(prediction, label))
        except ValueError as error:
            results.append(str(error))
    return results


def _label_step(
    step: PredictedStep,
    predictions: dict[str, Any],
    label: Label,
    results: Iterator[float | str],
    loss_range: tuple[float, float],
) -> LabelledStep:
    if label.label is UNSET:
        losses = label.losses if label.loss is None else {step.served: label.loss}
        return LabelledStep(step, losses or {})
    low, high = loss_range
    losses, problem, error_count = {}, "", 0
    # To drop the label would hide the worst predictions, and one broken arm would void them all.
    for arm, result in zip(predictions, results, strict=False):
        if isinstance(result, str) or isnan(result):
            losses[arm], error_count = high, error_count + 1
            problem = f"{arm!r} has no loss for prediction {label.prediction_id[:80]!r}: {result}"
        elif low <= result <= high:
            losses[arm] = result
        else:
            losses[arm] = min(max(result, low), high)
            problem = f"a loss of {result:g} for {arm!r} was clipped to loss_range [{low}, {high}]"
    return LabelledStep(step, losses if error_count < len(losses) else {}, problem)
