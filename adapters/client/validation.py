"""Validation of the values that a program passes to the client."""

import sys
from typing import Any

from armful.engine.protocol.errors import ArmfulError
from armful.engine.protocol.messages import MAX_CONTEXT_LENGTH

UNBOUNDED_LOSS_RANGE = (-sys.float_info.max, sys.float_info.max)
"""Applies until the first decision gives the app's `loss_range`."""


def validate_loss(name: str, loss: Any, loss_range: tuple[float, float]) -> float:
    """Return the loss of the arm or action `name` as a float within `loss_range`."""
    try:
        # Comparing a model's prediction with a label often gives an array of one number.
        number = float(loss.item() if hasattr(loss, "item") else loss)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise ArmfulError(f"The loss of {name!r} must be one number, not {loss!r}.") from None
    low, high = loss_range
    if not low <= number <= high:
        raise ArmfulError(
            f"The loss of {name!r} is {number}, outside the app's loss_range [{low:g}, {high:g}]."
        )
    return number


def validate_losses(losses: Any, loss_range: tuple[float, float]) -> dict[str, float]:
    """Return a mapping of losses by arm as a dict of floats within `loss_range`."""
    low, high = loss_range
    if type(losses) is dict:  # the usual case, which needs no copy
        for arm, loss in losses.items():
            if not (type(loss) is float and low <= loss <= high and type(arm) is str):
                break
        else:
            return losses
    return {str(arm): validate_loss(arm, loss, loss_range) for arm, loss in losses.items()}


def validate_number(value: Any, name: str, minimum: float = 0.0) -> float:
    """Return the option `name` as a float that is positive and at least `minimum`."""
    if not (hasattr(value, "__float__") and value > 0 and value >= minimum):
        bound = f"at least {minimum:g}" if minimum else "above 0"
        raise ArmfulError(f"{name} must be a number {bound}, not {value!r}.")
    return float(value)


def validate_short_text(value: Any, name: str, max_length: int = MAX_CONTEXT_LENGTH) -> str | None:
    """Return the parameter `name` as a plain `str`, or None if it is None or empty."""
    if value is None:
        return None
    if not isinstance(value, str) or len(value) > max_length:
        raise ArmfulError(
            f"{name} must be text of at most {max_length} characters, not {value!r:.100}."
        )
    try:
        return value.encode().decode() or None  # also converts an enum or a NumPy string
    except UnicodeError:
        raise ArmfulError(f"{name} must be valid Unicode, not {value!r}.") from None
