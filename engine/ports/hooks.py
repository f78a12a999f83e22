"""The plugin hooks. They register objects at startup; none runs for each decision."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from armful.engine.core.policy import BasePolicy
    from armful.engine.ports.observer import Committed

hookspec = pluggy.HookspecMarker("armful")
hookimpl = pluggy.HookimplMarker("armful")


@hookspec
def armful_policies() -> "Mapping[str, type[BasePolicy[Any, Any, Any]]]":
    """Return policy classes by the names that users type."""
    raise NotImplementedError


@hookspec
def armful_losses() -> Mapping[str, Callable[[Any, Any], float]]:
    """Return functions of (prediction, label) by the names that an app's `loss` may have."""
    raise NotImplementedError


@hookspec
def armful_observers() -> "Sequence[Callable[[Committed], object]]":
    """Return functions for `armful serve` to call with each device's part of each commit.

    Each runs on its own thread, so it may block or raise without delaying a decision.
    """
    raise NotImplementedError
