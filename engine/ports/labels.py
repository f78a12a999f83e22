"""The records that join cloud labels to predictions."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

LabelOutcome = Literal["accepted", "pending", "duplicate", "conflict", "expired"]
"""accepted: joined to its prediction. pending: stored until the prediction arrives.
duplicate: an equal label is stored. conflict: a different label is stored, and stands.
expired: the prediction is older than `label_timeout`."""


class Label(Struct, frozen=True, omit_defaults=True, gc=False):
    """The outcome of one prediction. Exactly one of `label`, `losses` and `loss` is set."""

    prediction_id: str
    label: Any | UnsetType = UNSET
    losses: dict[str, float] | None = None
    loss: float | None = None
    """The served arm's loss."""


class PendingPrediction(Struct, array_like=True, gc=False):
    """A prediction that waits for its label. If an id is reused, the first prediction stands."""

    prediction_id: str
    expires_at: float
    record: bytes
    """The step and the arms' predictions, encoded by the session. Opaque to a store."""


class MatchedLabel(Struct, gc=False):
    """A label that is joined to its prediction, and not yet applied to the device's session."""

    app: str
    device: str
    record: bytes
    label: Label
