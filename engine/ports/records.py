"""The records that the engine passes to a store."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from armful.engine.core.buckets import Buckets
from armful.engine.core.ledger import Ledger
from armful.engine.ports.labels import PendingPrediction

DeviceKey = tuple[str, str]
"""An app's name and a device's id."""

CommandType = Literal["pin", "release", "reset", "retire"]
EntryKind = (
    Literal["hello", "loss", "label", "timeout", "configure", "inactive"]
    | CommandType
    | Literal["checkpoint", "decision", "fleet", "policy_failure"]
)


class Entry(Struct, array_like=True, gc=False):
    """One record of a device's log. A session is a function of its entries, in order.

    A `checkpoint` holds the session at that point, and a `decision` the message that it then
    published. `fleet` and `policy_failure` precede the input whose policy call they belong to.
    The other kinds are inputs.
    """

    timestamp: float
    kind: EntryKind
    payload: bytes = b""


class Summary(Struct, kw_only=True, omit_defaults=True):
    """The part of a device's state that can be read without loading its session.

    The encoded field names are the stored format.
    """

    app: str
    device: str
    kind: str
    policy: str
    config_digest: int
    ledger: Ledger
    decision: bytes
    last_seen: float
    arms: Sequence[str] = ()
    """The arms of the current decision."""
    deadline: float | None = field(default=None, name="due")
    """When the session's next timer expires."""
    explanation: str = field(default="", name="why")
    caveat: str = ""
    fault: str = ""
    """The policy's latest failure, or the reason why no arm is feasible."""
    has_feasible_arm: bool = True
    pinned: Sequence[str] = ()
    unloadable: Sequence[str] = ()
    rejected_count: int = field(default=0, name="refused")
    missing_count: int = field(default=0, name="missing")
    shed: int = 0
    retired: bool = False
    group: str = ""
    memory_mb: float | None = None
    tags: Sequence[str] = ()
    hosted: Sequence[str] | None = None
    """The arms that the device last reported as loaded, or None if it reports none."""
    shadow: Sequence[str] = ()
    """The arms of the current decision that serve in no context."""
    pick_count: int = 0
    """The number of picks that the device has reported, labelled or not."""
    prediction_count: int = 0
    unserved_count: int = 0
    """The number of picks that found no model."""
    rejected_label_count: int = 0
    """The number of matched cloud labels that gave no loss."""
    label_error: str = ""
    """The latest problem with a cloud label's losses since the config last changed."""
    device_fault: str = ""
    """The problem that the device itself last reported."""
    duplicate_id_time: float | None = None
    """When two live processes were last detected under this device id."""
    has_contribution: bool = False
    """Whether the session holds fleet statistics."""


class Change(Struct):
    """Everything that one commit does to one device. A store applies it atomically."""

    summary: Summary
    entries: list[Entry]
    """Never empty. Only the first can be a checkpoint, and a device's log starts with one."""
    snapshot: bytes | None
    """The session after these entries. A device's first change always has one."""
    predictions: Sequence[PendingPrediction] = ()
    applied_labels: Sequence[str] = ()
    """The prediction ids of the matched labels that these entries consumed."""
    metrics: Buckets = {}
    """Increments to the app's time buckets."""


class StoredSession(Struct):
    """The data from which a session is restored."""

    snapshot: bytes
    tail: list[Entry]
    """The entries since the snapshot. None of them called the policy."""


class OperatorCommand(Struct):
    """An operator's command. It stays in the store until an engine has applied it."""

    app: str
    device: str
    command_type: CommandType = field(name="verb")
    arms: Sequence[str] = ()
    id: int = 0
    """Assigned by the store."""


class Document(Struct, frozen=True):
    """A small named value, such as a token's hash or an applied config."""

    name: str
    body: bytes
    revision: int
    """Positive, and greater after each write to this name."""
