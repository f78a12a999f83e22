"""The interfaces that adapters implement for the engine, and the records that cross them."""

from collections.abc import Callable

from armful.engine.ports.bus import Bus, Listener, Message
from armful.engine.ports.exchange import FleetExchange
from armful.engine.ports.labels import Label, LabelOutcome, MatchedLabel, PendingPrediction
from armful.engine.ports.records import (
    Change,
    CommandType,
    DeviceKey,
    Document,
    Entry,
    OperatorCommand,
    StoredSession,
    Summary,
)
from armful.engine.ports.runner import (
    LossRequest,
    PolicyFailure,
    PolicyRequest,
    PolicyResult,
    PolicyRunner,
)
from armful.engine.ports.store import BACKUP_DOCUMENT, Store, StoreUnavailableError, iter_summaries

Clock = Callable[[], float]
"""Returns the time in seconds since the Unix epoch."""

__all__ = [
    "BACKUP_DOCUMENT",
    "Bus",
    "Change",
    "Clock",
    "CommandType",
    "DeviceKey",
    "Document",
    "Entry",
    "FleetExchange",
    "Label",
    "LabelOutcome",
    "Listener",
    "LossRequest",
    "MatchedLabel",
    "Message",
    "OperatorCommand",
    "PendingPrediction",
    "PolicyFailure",
    "PolicyRequest",
    "PolicyResult",
    "PolicyRunner",
    "Store",
    "StoreUnavailableError",
    "StoredSession",
    "Summary",
    "iter_summaries",
]
