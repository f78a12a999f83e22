"""The outputs of applying log entries to a session."""

from msgspec import Struct, field

from armful.engine.metrics import MetricsRecorder
from armful.engine.ports import PendingPrediction
from armful.engine.protocol.messages import MAX_CONTEXTS, Ack, Boot, Error, Event, EventId

MAX_ERRORS = 100
_MAX_ERROR_LENGTH = 500


class SegmentNames(dict[str, str]):
    """Maps the first `MAX_CONTEXTS` names looked up to themselves, and later ones to "".

    Contexts and groups are keys of an app's metrics, so their number must be bounded.
    """

    def __missing__(self, name: str) -> str:
        if len(self) > MAX_CONTEXTS:
            return ""
        self[name] = name
        return name


class Replies(Struct):
    """Nothing here may be published before the entries that produced it are committed."""

    metric_contexts: SegmentNames = field(default_factory=SegmentNames)
    metric_groups: SegmentNames = field(default_factory=SegmentNames)
    metrics: MetricsRecorder = field(default_factory=MetricsRecorder)
    acks: dict[Boot, Ack] = field(default_factory=dict)
    errors: list[Error] = field(default_factory=list)
    applied_events: list[Event] = field(default_factory=list)
    released_event_count: int = 0
    """The number of applied events that are no longer in `applied_events`."""
    failed_arms: list[str] = field(default_factory=list)
    """The arms that the device could not load."""
    decisions: list[bytes] = field(default_factory=list)
    """The new decisions, encoded. An empty one clears the retained decision."""
    predictions: list[PendingPrediction] = field(default_factory=list)
    repeat_decision: bool = False
    rejected_count: int = 0

    def release_events(self) -> None:
        """Free the applied events, so that the next device's events reuse their memory."""
        self.metrics.sum_labels()
        self.released_event_count += len(self.applied_events)
        self.applied_events.clear()

    def reject(self, event: EventId | None, code: str, message: str) -> None:
        """Count a rejected `event`, or with None a whole message, and add up to `MAX_ERRORS`."""
        self.rejected_count += 1
        if len(self.errors) < MAX_ERRORS:
            seq, boot = (event.seq, event.boot) if event else (None, None)
            self.errors.append(Error(seq, code, message[:_MAX_ERROR_LENGTH], boot))
