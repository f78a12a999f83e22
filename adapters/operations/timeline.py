"""A device's timeline, built from the end of its history."""

import asyncio
from collections import deque
from contextlib import suppress
from itertools import groupby
from operator import attrgetter

import msgspec
from msgspec import Struct

from armful.adapters.operations.records import Timeline, TimelineEvent, TimelineSpan
from armful.engine.ports import DeviceKey, Entry, Store

MAX_ITEM_COUNT = 500

_MAX_HISTORY_BYTES = 8 << 20
_ENTRIES_PER_YIELD = 500
_DESCRIPTIONS = {
    "hello": "connected or resynchronized",
    "configure": "the app's config changed",
    "release": "released by an operator",
    "reset": "learning reset by an operator",
    "retire": "retired by an operator",
    "policy_failure": "the policy failed",
}


class _Rule(Struct):
    shadow: list[str] = []


class _Decision(Struct):
    id: int = 0
    arms: list[str] = []
    serve: _Rule = msgspec.field(default_factory=_Rule)
    serve_by_context: dict[str, _Rule] = {}


class _Event(Struct, gc=False):
    seq: int
    decision: int
    boot: str | int | None = None
    served: str | None = None
    loaded: list[str] | None = None
    failed: list[str] | None = None
    fault: str | None = None


_decode_events = msgspec.json.Decoder(list[_Event] | _Event).decode


async def build_timeline(store: Store, key: DeviceKey) -> Timeline:
    """Return the last `MAX_ITEM_COUNT` spans and events in the last 8 MiB of `key`'s history.

    Decisions and messages cover the same interval, so every span has its served counts.
    """
    entries: deque[Entry] = deque()
    byte_count = entry_count = 0
    async for entry in store.iter_history(key, _MAX_HISTORY_BYTES):  # a store may yield more
        if entry.kind in ("loss", "decision", "pin") or entry.kind in _DESCRIPTIONS:
            entries.append(entry)
            byte_count += len(entry.payload)
            while byte_count > _MAX_HISTORY_BYTES:
                byte_count -= len(entries.popleft().payload)
        if (entry_count := entry_count + 1) % _ENTRIES_PER_YIELD == 0:
            await asyncio.sleep(0)
    builder = _TimelineBuilder()
    for entry in entries:
        if entry.kind != "loss":
            builder.add_engine_entry(entry)
            continue
        with suppress(msgspec.DecodeError):  # the engine rejected an event of this message
            builder.add_device_message(entry)
    # A device repeats its hello until it is answered.
    runs = groupby(sorted(builder.events, key=attrgetter("at")), attrgetter("description"))
    events = [next(run) for _, run in runs]
    return Timeline(builder.spans[-MAX_ITEM_COUNT:], events[-MAX_ITEM_COUNT:])


class _TimelineBuilder:
    def __init__(self) -> None:
        self.spans: list[TimelineSpan] = []
        self.events: list[TimelineEvent] = []
        self._spans_by_decision: dict[int, TimelineSpan] = {}
        self._seen_events: set[tuple[str | int | None, int]] = set()

    def add_engine_entry(self, entry: Entry) -> None:
        if entry.kind == "decision":
            self._add_decision(
                entry.timestamp, msgspec.json.decode(entry.payload or b"{}", type=_Decision)
            )
        elif entry.kind == "pin":
            arms = ", ".join(msgspec.json.decode(entry.payload))
            self.events.append(TimelineEvent(entry.timestamp, "pin", f"pinned to {arms}"))
        else:
            self.events.append(
                TimelineEvent(entry.timestamp, entry.kind, _DESCRIPTIONS[entry.kind])
            )

    def add_device_message(self, entry: Entry) -> None:
        decoded = _decode_events(entry.payload)
        for event in decoded if isinstance(decoded, list) else [decoded]:
            if (event_id := (event.boot, event.seq)) in self._seen_events:
                continue
            self._seen_events.add(event_id)
            if event.served and (span := self._spans_by_decision.get(event.decision)):
                span.served_by_arm[event.served] = span.served_by_arm.get(event.served, 0) + 1
            if event.loaded:
                description = f"loaded {', '.join(event.loaded)}"
                self.events.append(TimelineEvent(entry.timestamp, "loaded", description))
            if event.failed:
                description = f"failed to load {', '.join(event.failed)}"
                self.events.append(TimelineEvent(entry.timestamp, "load_failed", description))
            if event.fault:
                self.events.append(TimelineEvent(entry.timestamp, "device_fault", event.fault))

    def _add_decision(self, at: float, decision: _Decision) -> None:
        rules = [decision.serve, *decision.serve_by_context.values()]
        arms = sorted(decision.arms)
        shadow = [arm for arm in arms if all(arm in rule.shadow for rule in rules)]
        if not self.spans or (self.spans[-1].arms, self.spans[-1].shadow) != (arms, shadow):
            if self.spans:
                self.spans[-1].end = at
            self.spans.append(TimelineSpan(at, None, arms, shadow, 0, {}))
        self.spans[-1].decision_count += 1
        self._spans_by_decision[decision.id] = self.spans[-1]
