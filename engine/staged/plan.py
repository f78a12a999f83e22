"""A staged policy's output."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from armful.engine.core.stored_names import stored_as
from armful.engine.protocol.staged_messages import Rule

MAX_RULES = 20_000

stored_as("armful.engine.staged.messages:Rule")(Rule)


@stored_as("armful.engine.staged.plan:Plan")
class Plan(Struct, frozen=True):
    """A lease: follow `rules` for the next `steps` rounds. Where no rule applies, a round stops.

    Every round runs something, so one rule must be `Rule((), None, action)`.
    """

    rules: Sequence[Rule]
    steps: int
    stop_after_exploring: bool = False
    """End a round with any action that it explores, in place of following the rules from there."""
    note: Any = None
    """Any value that the policy needs back with this lease's rounds."""
