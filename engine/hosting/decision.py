"""A hosting policy's output, `Decision`, and its input, `Observation`."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import force_setattr

from armful.engine.core.arrays import Floats, Ints
from armful.engine.core.stored_names import stored_as

_UNSET: Any = None


@stored_as("armful.engine.decision:ServeRule")
class ServeRule(Struct, frozen=True, omit_defaults=True):
    """Serve a hosted arm with probability proportional to exp(-rate * score).

    After each step, score = decay * score + loss. The default serves the arm with the lowest
    total loss in the lease.
    """

    rate: float = inf
    decay: float = 1.0
    scores: Sequence[float] = ()
    """One for each hosted arm, in the decision's order. Empty means all zero.

    An arm whose score is `SHADOW` is scored and never served.
    """
    carry: bool = False
    """Keep the device's own scores for the arms that it already hosts."""


@stored_as("armful.engine.decision:Decision")
class Decision(Struct, frozen=True, omit_defaults=True):
    """A lease: host `arms` (indices into `problem.arms`) for the next `steps` steps."""

    arms: Sequence[int]
    steps: int
    serve: ServeRule = ServeRule()
    full_feedback_at: Sequence[int] = ()
    """The offsets within the lease at which to have every arm scored."""
    note: Any = None
    """Any value that the policy needs back with this lease's losses, such as a probability."""
    serve_by_context: Mapping[str, ServeRule] = {}
    """A rule, with scores of its own, for each of these contexts. The others share `serve`."""
    label_limit: int | None = None
    """End the lease early once this many labels, of any lease, have arrived since it began."""

    def list_shadow_arms(self) -> list[int]:
        """Return the arms whose score is `SHADOW` under every serve rule."""
        rules = (self.serve, *self.serve_by_context.values())
        return [
            arm
            for slot, arm in enumerate(self.arms)
            if all(rule.scores and rule.scores[slot] == inf for rule in rules)
        ]


@stored_as("armful.engine.decision:Observation")
class Observation(Struct, frozen=True):
    """Losses from one lease, scaled to 0..1. With late labels, a lease has several of these."""

    decision: Decision
    """As issued. Under a pin or a daily cap it is not the policy's own, and has no note.

    For a closed lease, it has only `arms` and `steps`.
    """
    start: int
    """The device's step count when the lease began."""
    offsets: Ints
    """Ascending, one per row of `losses`. They exceed `steps` if the next decision was late."""
    losses: Floats
    """A row for each step and a column for each arm of `decision.arms`; NaN if not scored."""
    feedback_offsets: Ints
    feedback: Floats
    """A row for each full feedback and a column for each arm of the problem. Never NaN."""
    final: bool
    """The lease has ended. Further labels may follow, also final, and with no note."""
    context_names: tuple[str, ...] = ("",)
    """Index 0 is "", which means no context. Other indices may differ between observations."""
    contexts: Ints = _UNSET
    """For each row of `losses`, an index into `context_names`."""
    feedback_contexts: Ints = _UNSET
    """For each row of `feedback`, an index into `context_names`."""
    served: Ints = _UNSET
    """For each row of `losses`, the column of the arm that served, or -1 if it has none."""

    def __post_init__(self) -> None:
        if self.contexts is _UNSET:
            force_setattr(self, "contexts", np.zeros(len(self.offsets), np.int64))
        if self.feedback_contexts is _UNSET:
            force_setattr(self, "feedback_contexts", np.zeros(len(self.feedback), np.int64))
        if self.served is _UNSET:
            force_setattr(self, "served", np.full(len(self.offsets), -1))
