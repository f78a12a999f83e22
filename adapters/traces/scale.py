"""Checking values against their declared range, and scaling them to losses from 0 to 1."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armful.adapters.common.options import format_option
from armful.engine.core.arrays import Floats, Ints
from armful.engine.protocol.errors import ArmfulError


def build_cell_error(source: str, row: int, column: str, problem: str) -> ArmfulError:
    return ArmfulError(f"{source}: row {row}, column {column[:80]!r}: {problem}")


@dataclass(frozen=True)
class Scale:
    low: float = 0.0
    high: float = 1.0
    rewards: bool | None = None
    """Whether higher is better. None if the user did not say, which is read as False."""

    def contains(self, values: Floats) -> bool:
        """Return whether all `values` are in range. NaN is not."""
        return bool(self.low <= values.min() and values.max() <= self.high)

    def check_range(
        self,
        values: Floats,
        source: str,
        rows: Ints | range,
        columns: Sequence[str],
        prefix: str = "",
    ) -> None:
        """Raise ArmfulError at the first value out of range. `rows` and `columns` locate it."""
        if self.contains(values):
            return
        row, column = np.argwhere(~((self.low <= values) & (values <= self.high)))[0]
        value = float(values[row, column])
        hint = (
            ""
            if self.rewards or prefix
            else f" If higher is better, add {format_option('rewards', True)} too."
        )
        problem = (
            f"{prefix}{value!r} is outside the range {self.low:g} to {self.high:g}. Correct it, "
            f"declare the range with {format_option('loss_range', ('LOW', 'HIGH'))}, or leave "
            f"the column out with {format_option('ignore', [columns[column]])}.{hint}"
            if np.isfinite(value)
            else f"{value} is not a finite number. Fill it in, or remove the row."
        )
        raise build_cell_error(source, int(rows[row]), columns[column], problem)

    def to_losses(self, values: Floats) -> Floats:
        if self.rewards:
            return (self.high - values) / (self.high - self.low)
        if (self.low, self.high) == (0, 1):
            return values
        return (values - self.low) / (self.high - self.low)
