"""The wire messages. The device client imports this module, so it depends only on msgspec."""

from typing import Annotated, Any

from msgspec import Meta, Struct

PROTOCOL_VERSION = 2
MAX_MESSAGE_BYTES = 1 << 20
MAX_OFFSET = 2**31 - 1
MAX_CONTEXTS = 64
"""The number of distinct contexts that are tracked. Further ones count as no context."""
MAX_CONTEXT_LENGTH = 64
MAX_PREDICTION_ID_LENGTH = 1024

SHADOW_WIRE_SCORE = 1e300
"""A shadow arm's entry in `scores`, because JSON has no infinity."""

Seq = Annotated[int, Meta(ge=0, le=2**48)]
Offset = Annotated[int, Meta(ge=0, le=MAX_OFFSET)]
Boot = Annotated[str, Meta(max_length=64)] | Annotated[int, Meta(ge=0, le=2**63 - 1)] | None
ShortText = Annotated[str, Meta(max_length=MAX_CONTEXT_LENGTH)]
FaultText = Annotated[str, Meta(max_length=500)]
PredictionId = Annotated[str, Meta(min_length=1, max_length=MAX_PREDICTION_ID_LENGTH)]


class Hello(Struct, omit_defaults=True):
    """A device's capabilities. An absent field keeps the value of an earlier hello."""

    full_feedback: bool | None = None
    arms: list[str] | None = None
    reports_loads: bool = False
    shed: Seq | None = None
    """The number of events that the device has ever dropped from a full spool."""
    boot: Boot = None
    """If given, the hello is also answered on `ack`, which confirms that it was received."""
    protocol: Annotated[int, Meta(ge=1, le=1000)] | None = None
    """2 or more for a device that implements `shadow`, `serve_by_context` and `fallback`."""
    instance: ShortText | None = None
    """Random for each process that picks. A process that only reports omits it."""
    group: ShortText | None = None
    memory_mb: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    tags: Annotated[list[ShortText], Meta(max_length=64)] | None = None
    fault: FaultText | None = None

    @property
    def is_complete(self) -> bool:
        """Whether an absent `group`, `memory_mb` or `tags` clears the earlier value."""
        return (self.protocol or 1) >= 2 and self.instance is not None


class EventId(Struct, kw_only=True, omit_defaults=True, gc=False):
    """The identity of an event. A rejected event also consumes its `seq`."""

    seq: Seq
    boot: Boot = None
    first_seq: Seq = 0


class Event(EventId, kw_only=True):
    """The fields that events of every kind of app share."""

    decision: Seq
    epoch: str | None = None
    offset: Offset | None = None
    picks: Offset | None = None
    origin: ShortText | None = None
    """The process that made the pick. One loss counts for each (decision, origin, offset)."""
    fault: FaultText | None = None
    """A problem on the device, for `armful status`. "" clears it."""


class HostingEvent(Event, kw_only=True):
    """A step's losses, a step's predictions, a full feedback, or else the device's state."""

    served: str | None = None
    losses: dict[str, float] | None = None
    full_feedback: bool = False
    loaded: list[str] | None = None
    failed: list[str] | None = None
    context: ShortText | None = None
    prediction_id: PredictionId | None = None
    predictions: dict[str, Any] | None = None
    """Each scored arm's prediction, to be joined with a label by `prediction_id`."""
    hosted: list[str] | None = None
    """Every arm that is loaded now."""
    unserved: Seq | None = None
    """The number of picks that found no model since the previous event with this field."""


class DecisionMessage(Struct, kw_only=True):
    """The fields that decisions of every kind of app share."""

    id: int
    epoch: str
    steps: int
    loss_range: tuple[float, float]


class ServeRuleMessage(Struct, omit_defaults=True):
    """A serve rule. A `rate` of None is infinite."""

    rate: float | None
    decay: float
    scores: dict[str, float]
    carry: bool
    seed: int
    shadow: list[str] = []
    """The arms that are scored and never served under this rule."""


class Model(Struct, frozen=True):
    """An arm's model file."""

    name: str
    uri: str | None = None
    sha256: str | None = None


class HostingDecisionMessage(DecisionMessage, kw_only=True, omit_defaults=True):
    """The arms to host, and how to serve them."""

    arms: list[str]
    active: str
    full_feedback_at: list[int]
    serve: ServeRuleMessage
    capacity: int
    """The number of arms that may be loaded at once, not counting `fallback`."""
    models: list[Model] = []
    """The hosted arms and the fallback arm, where they have a `uri` or a `sha256`."""
    serve_by_context: dict[str, ServeRuleMessage] = {}
    fallback: str | None = None
    """The arm that is always loaded. It is in `arms` only while the policy uses it."""
    memory_mb: float | None = None
    """The memory budget that the decision was made for, fallback arm included."""
    sizes_mb: dict[str, float] = {}
    """The sizes of the hosted arms and the fallback arm, where they have one."""


class Ack(Struct, omit_defaults=True):
    """Every event of `boot` up to and including `seq` is stored."""

    seq: int
    boot: Boot = None


class Error(Struct, omit_defaults=True):
    """The reason why an event was rejected, or with no `seq`, a whole message."""

    seq: int | None
    code: str
    message: str
    boot: Boot = None
