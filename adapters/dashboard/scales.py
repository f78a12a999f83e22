"""The mapping from values to horizontal positions in the pages' SVG figures."""

from collections.abc import Iterable


class LinearScale:
    """Covers all `values`, with `margin` percent of the figure's width free at each end."""

    def __init__(self, values: Iterable[float], margin: float = 0.0) -> None:
        ordered = sorted(values)
        self.low, self.high, self._margin = ordered[0], ordered[-1], margin

    def get_position(self, value: float) -> str:
        """Return the position of `value`, as an SVG percentage."""
        if self.high == self.low:
            return "50%"
        return f"{self._margin + self._get_percent(value - self.low):.2f}%"

    def get_width(self, length: float, min_percent: float = 0.0) -> str:
        """Return the width of an interval of `length`, as an SVG percentage."""
        return f"{max(self._get_percent(length), min_percent):.2f}%"

    def _get_percent(self, length: float) -> float:
        return (100 - 2 * self._margin) * length / ((self.high - self.low) or 1.0)
