"""The conditions of a simulation that are not part of an app's config."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from armful.engine.core.app import App

DEFAULT_DEVICE = "replay"
"""The id, and so the seed, of the device in a trace that names none."""


class SimulationSettings(Struct, frozen=True, kw_only=True):
    label_delay: int = 0
    """The number of a device's own steps after which a step's label arrives."""
    label_rate: float = 1.0
    """The probability that a step has a label. The draw depends only on the seed and the device."""
    observe: Literal["hosted", "served"] = "hosted"
    """The arms whose losses a label reveals, in a hosting app."""
    memory_mb: float | Mapping[str, float] | None = None
    """The memory budget of every device, or of each by id. None means no limit."""
    tags: Sequence[str] | None = None
    """The tags of every device. None means that devices can run every arm."""
    config_changes: Sequence[tuple[int, App]] = ()
    """Pairs of a fleet step, ascending, and the app from that step on, with the same policy."""

    def get_memory_mb(self, device: str) -> float | None:
        """Return the memory budget of `device`, or None for no limit."""
        budgets = self.memory_mb
        return budgets.get(device) if isinstance(budgets, Mapping) else budgets


DEFAULT_SETTINGS = SimulationSettings()
