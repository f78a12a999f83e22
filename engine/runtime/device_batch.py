"""One device's inputs for one commit, and the outputs of applying them."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct, field

from armful.engine.core.ledger import Ledger
from armful.engine.ports import Change, DeviceKey, Entry, MatchedLabel, Message, OperatorCommand
from armful.engine.ports.observer import Committed
from armful.engine.protocol.errors import MessageRejectedError
from armful.engine.protocol.messages import Error
from armful.engine.protocol.topics import build_topic
from armful.engine.runtime.session_cache import CachedSession
from armful.engine.runtime.snapshots import save_session
from armful.engine.sessions.replies import Replies

# A longer tail of entries would slow a restart; more frequent snapshots would wear the disk.
_MAX_TAIL_BYTES = 32 << 10

_encode = msgspec.json.encode


class DeviceBatch(Struct):
    """The inputs are set first. `DeviceProcessor` then fills in the remaining fields."""

    key: DeviceKey
    messages: Sequence[Message] = ()
    labels: Sequence[MatchedLabel] = ()
    commands: Sequence[OperatorCommand] = ()
    repeat_decision: bool = False

    cached: CachedSession | None = None
    """None if the inputs were rejected as a whole."""
    replies: Replies | None = None
    initial_ledger: Ledger | None = None
    entries: list[Entry] = field(default_factory=list)
    applied_labels: Sequence[str] = ()
    needs_snapshot: bool = False
    rejection: MessageRejectedError | None = None

    def build_change(self, now: float) -> Change:
        """Return what the store must commit. The batch must have entries."""
        cached, replies = self.cached, self.replies
        assert cached and replies and self.initial_ledger
        session, snapshot = cached.session, None
        # A snapshot follows each policy call, so that a restart never repeats one.
        if self.needs_snapshot or cached.bytes_since_snapshot > _MAX_TAIL_BYTES:
            snapshot, cached.bytes_since_snapshot = save_session(session), 0
        if session.ledger != self.initial_ledger:
            has_default_arm = getattr(session.problem, "default_arm", None) is not None
            replies.metrics.record_ledger(now, self.initial_ledger, session.ledger, has_default_arm)
        return Change(
            session.build_summary(self.key[0]),
            self.entries,
            snapshot,
            replies.predictions,
            self.applied_labels,
            replies.metrics.take_buckets(),
        )

    def build_messages(self) -> list[Message]:
        """Return the errors, the decision and the acks to publish after the commit."""
        if self.rejection and self.messages:
            return [build_error_message(self.key, self.rejection)]
        cached, replies = self.cached, self.replies
        if cached is None or replies is None:
            return []
        prefix = build_topic(*self.key, "")
        messages = [Message(prefix + "error", _encode(error)) for error in replies.errors]
        decision = cached.session.encoded_decision
        if replies.decisions or ((replies.repeat_decision or self.repeat_decision) and decision):
            messages.append(Message(prefix + "decision", decision, retain=True))
        for ack in replies.acks.values():
            messages.append(Message(prefix + "ack", _encode(ack)))
        return messages

    def build_committed(self) -> Committed:
        """Return the record for observers. The batch must have a session."""
        cached, replies = self.cached, self.replies
        assert cached and replies and self.initial_ledger
        return Committed(
            *self.key,
            replies.applied_events,
            replies.decisions,
            cached.session.ledger.cost - self.initial_ledger.cost,
            replies.rejected_count,
            cached.session.fault,
            replies.released_event_count + len(replies.applied_events),
        )


def build_error_message(key: DeviceKey, error: MessageRejectedError) -> Message:
    """Return the message that rejects a whole message of the device `key`."""
    return Message(build_topic(*key, "error"), _encode(Error(None, error.code, str(error))))
