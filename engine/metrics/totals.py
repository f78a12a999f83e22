"""Cost, traffic and label coverage, from one bucket or from the sum of a period's."""

from msgspec import Struct

from armful.engine.metrics.buckets import (
    TOTALS,
    TRAFFIC,
    ReadOnlyBucket,
    TotalField,
    TrafficField,
    encode_key,
    select_values,
)


class Totals(Struct, frozen=True):
    """Costs are in units of scaled loss. Over all time they equal the sum of the ledgers."""

    pick_count: int
    """Steps or rounds served, labelled or not."""
    prediction_count: int
    """Steps whose predictions were recorded, to be joined to a label."""
    label_count: int
    """Steps or rounds whose loss is known. This is the ledger's `steps`."""
    label_coverage: float | None
    """The labelled share of the picks, from 0 to 1. None without picks."""
    mean_label_delay_seconds: float | None
    """From a recorded prediction to its label. None without such labels."""
    loss: float
    """Of the labelled steps only."""
    switches: int
    switching_cost: float
    feedback_requests: int
    requesting_cost: float
    spent: float
    spending_cost: float
    cost: float
    served_by_arm: dict[str, int]
    """Steps by the arm that served them, where a prediction or a label names it."""


def get_total_values(bucket: ReadOnlyBucket) -> list[float]:
    """Return the values of `bucket` that `TotalField` indexes."""
    values = list(bucket.get(encode_key(TOTALS), ()))
    return values + [0.0] * (TotalField.FIELD_COUNT - len(values))


def compute_totals(bucket: ReadOnlyBucket) -> Totals:
    """Return the totals of `bucket`, of a hosting or a staged app."""
    values = get_total_values(bucket)
    labels, timed_labels = values[TotalField.LABELS], values[TotalField.TIMED_LABELS]
    picks = max(values[TotalField.PICKS], values[TotalField.PREDICTIONS])
    delay_seconds = values[TotalField.LABEL_DELAY_SECONDS]
    costs = (
        TotalField.LOSS,
        TotalField.SWITCHING_COST,
        TotalField.REQUESTING_COST,
        TotalField.SPENDING_COST,
    )
    return Totals(
        pick_count=round(picks),
        prediction_count=round(values[TotalField.PREDICTIONS]),
        label_count=round(labels),
        label_coverage=min(1.0, labels / picks) if picks else None,
        mean_label_delay_seconds=delay_seconds / timed_labels if timed_labels else None,
        loss=values[TotalField.LOSS],
        switches=round(values[TotalField.SWITCHES]),
        switching_cost=values[TotalField.SWITCHING_COST],
        feedback_requests=round(values[TotalField.FEEDBACK_REQUESTS]),
        requesting_cost=values[TotalField.REQUESTING_COST],
        spent=values[TotalField.SPENT],
        spending_cost=values[TotalField.SPENDING_COST],
        cost=sum(values[field] for field in costs),
        served_by_arm={
            arm: round(traffic[TrafficField.SERVED])
            for (arm,), traffic in select_values(bucket, TRAFFIC)
        },
    )
