"""Decoding of a device's payloads into typed messages."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

import msgspec

from armful.engine.protocol.errors import MessageRejectedError
from armful.engine.protocol.messages import Event, EventId, Hello

T = TypeVar("T")
EventT = TypeVar("EventT", bound=Event)

MAX_EVENTS = 20_000


class MalformedEvent(msgspec.Struct):
    """An item that is not a valid event. `identity` is set if its `seq` and `boot` are valid."""

    identity: EventId | None
    reason: str


def decode_hello(payload: bytes) -> Hello:
    """Return the hello in `payload`, or raise `MessageRejectedError`."""
    try:
        return _convert_item(_parse_json(payload or b"{}"), Hello)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise MessageRejectedError("bad_hello", f"{error}. The minimal hello is {{}}.") from None


def decode_events(payload: bytes, message_type: type[EventT]) -> Sequence[EventT | MalformedEvent]:
    """Return the items in `payload`. Raise `MessageRejectedError` if none has an identity."""
    try:
        decoded = _get_decoder(message_type).decode(payload)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        # Decode each item separately, so that one invalid event does not reject the others.
        items = _parse_json(payload)
        events = [_decode_item(item, message_type) for item in _check_event_count(items)]
        if all(isinstance(event, MalformedEvent) and not event.identity for event in events):
            raise MessageRejectedError("bad_event", getattr(events[0], "reason", "")) from None
        return events
    return _check_event_count(decoded)


def _check_event_count(decoded: Any) -> list[Any]:
    items = decoded if type(decoded) is list else [decoded]
    if not items:
        raise MessageRejectedError("bad_event", "The array holds no event.")
    if len(items) > MAX_EVENTS:
        raise MessageRejectedError("too_large", f"An array may hold at most {MAX_EVENTS} events.")
    return items


@cache
def _get_decoder(message_type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(message_type | list[message_type])


def _parse_json(payload: bytes) -> Any:
    # Unlike msgspec, the standard parser reads NaN, so that only its own event is rejected.
    try:
        return json.loads(payload)
    except ValueError as error:
        raise MessageRejectedError("bad_json", f"The message is not JSON: {error}.") from None
    except RecursionError:
        raise MessageRejectedError("too_deep", "The message is nested too deeply.") from None


def _decode_item(item: Any, message_type: type[EventT]) -> EventT | MalformedEvent:
    try:
        return _convert_item(item, message_type)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        reason = f"{error}."
    try:
        return MalformedEvent(_convert_item(item, EventId), reason)
    except (msgspec.ValidationError, UnicodeError, OverflowError):
        return MalformedEvent(None, reason)


def _convert_item(item: Any, message_type: type[T]) -> T:
    converted = msgspec.convert(item, message_type)
    msgspec.msgpack.encode(converted)  # rejects an unpaired surrogate, which cannot be stored
    return converted
