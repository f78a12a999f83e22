"""The test cases on which the checks run a policy."""

from collections.abc import Sequence
from sys import maxsize
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.random import Generator
from numpy.typing import NDArray

from armful.engine.core.arrays import Floats

TABLE_STEPS = 4096
"""The number of generated rows, which a run repeats cyclically."""


class CyclicRows:
    """An endless sequence that repeats the rows of `table`, for slicing like a trace's array."""

    def __init__(self, table: NDArray[Any]) -> None:
        self._table = table

    def __len__(self) -> int:
        return maxsize

    def __getitem__(self, steps: slice) -> NDArray[Any]:
        return self._table.take(np.arange(steps.start, steps.stop) % len(self._table), axis=0)


class LossPattern(Struct, frozen=True):
    """The arm or action named `best` has the mean loss `low`, and all others have `high`."""

    low: float
    high: float
    best: str = ""
    noise: Literal["none", "bernoulli", "uniform", "swap"] = "none"

    def generate_table(self, names: Sequence[str], rng: Generator) -> Floats:
        """Return `TABLE_STEPS` rows of losses, with a column for each of `names`."""
        means = [self.low if name == self.best else self.high for name in names]
        table = np.tile(np.array(means, np.float64), (TABLE_STEPS, 1))
        if self.noise == "bernoulli":
            return (rng.random(table.shape) < table).astype(np.float64)
        if self.noise == "swap":
            table[TABLE_STEPS // 2 :] = self.low + self.high - table[0]
        return rng.random(table.shape) if self.noise == "uniform" else table

    def __str__(self) -> str:
        if self.noise == "uniform":
            return "random losses"
        if self.low == self.high:
            return f"every loss {self.low:g}"
        means = f"{self.low:g} for {self.best} and {self.high:g} for the rest"
        return {
            "none": f"a loss of {means}",
            "bernoulli": f"losses of 0 or 1, with a mean of {means}",
            "swap": f"a loss of {means}, swapped every {TABLE_STEPS // 2:,} steps",
        }[self.noise]


RANDOM_LOSSES = LossPattern(0, 1, noise="uniform")


class Case(Struct, frozen=True):
    """An app, and the conditions under which one device runs it."""

    app: Any
    losses: LossPattern = RANDOM_LOSSES
    steps: int = 2000
    """The length of the run, subject to `min_decisions` and `max_decisions`."""
    min_decisions: int = 8
    max_decisions: int = 60
    next_app: Any = None
    """The app after a config change, under which the run continues for the same length."""
    irregular_labels: bool = False
    """Labels are late, split or lost, and some leases are overridden, shortened or overrun."""
    label_delay: int = 0
    """In steps. Ignored with `irregular_labels`."""
    has_labels: bool = True
    """False withholds every label from the policy."""
    served_only: bool = False
    """A label has only the served arm's loss."""
    memory_mb: float | None = None
    contexts: tuple[str, ...] = ("",)
    """Each step has one of these at random. The first must be "", which means no context."""
    context_shift: bool = False
    """In context number i, the best arm is the one i columns after `losses.best`."""
    peer_losses: LossPattern | None = None
    """The losses of the other devices, or None if there are none."""
    peer_copies: int = 1
    """How many times each simulated peer is counted in the fleet statistics."""
    must_learn: bool = False
    can_shrink: bool = True
    """False if a simpler app would test something else: with one arm, every policy learns."""

    def list_conditions(self) -> list[str]:
        """Describe everything but the apps that differs from the defaults."""
        conditions = {
            str(self.losses): self.losses != RANDOM_LOSSES,
            "late and missing labels, and some leases that the engine overrides": (
                self.irregular_labels
            ),
            f"labels {self.label_delay:,} steps late": self.label_delay,
            "only the served arm's loss": self.served_only,
            f"memory_mb {self.memory_mb}": self.memory_mb is not None,
            f"{len(self.contexts) - 1} contexts, and steps without one": len(self.contexts) > 1,
            "a different best arm in each context": self.context_shift,
            f"other devices with {self.peer_losses}": self.peer_losses,
            f"{self.peer_copies:,} copies of each": self.peer_copies > 1,
            f"seed {self.app.seed}": self.app.seed,
        }
        return [text for text, applies in conditions.items() if applies]
