"""The messages of staged apps. The device client imports this, so it depends only on msgspec."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from armful.engine.protocol.feedback import Feedback
from armful.engine.protocol.messages import DecisionMessage, Event

MAX_ACTIONS = 64

Path = tuple[str, ...]
"""The actions that a round has run so far, in order."""


class Rule(Struct, frozen=True, omit_defaults=True):
    """The next step after the actions `ran`, if the last of them produced `feedback`."""

    ran: Path
    feedback: str | None
    """None matches every feedback that has no rule of its own."""
    next: str | None
    """The action to run, or None to stop."""
    explore: Mapping[str, int] = {}
    """Actions to run in place of `next`, each with its maximum count for the lease."""


class StagedDecisionMessage(DecisionMessage, kw_only=True):
    """A plan on the wire."""

    plan: Sequence[Rule]
    stop_after_exploring: bool
    actions: Sequence[str]
    bins: Mapping[str, Sequence[float]]
    seed: int


class Stage(Struct, omit_defaults=True, gc=False):
    """One action of a round, with its feedback and loss."""

    action: Annotated[str, Meta(max_length=256)]
    feedback: Feedback = None
    loss: float | None = None


class StagedEvent(Event, kw_only=True):
    """A finished round or, with no `stages`, the device's progress."""

    start: Feedback = None
    stages: Annotated[list[Stage], Meta(min_length=1, max_length=MAX_ACTIONS)] | None = None
