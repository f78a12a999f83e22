"""Errors whose messages are written for the user."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_LISTED_NAMES = 20


class ArmfulError(Exception):
    """Invalid input. The message names the cause and the fix, and needs no traceback."""


class InvalidDecisionError(ArmfulError):
    """A policy returned a decision that the device cannot follow."""


class NoFeasibleArmError(ArmfulError):
    """None of an app's arms meets a device's memory budget and tags."""


class MessageRejectedError(ArmfulError):
    """A device's message cannot be applied. The engine publishes `code` on the `error` topic."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known_names` to `name`, or lists them."""
    names = list(known_names)
    if matches := get_close_matches(name, names, n=1):
        return f"Did you mean {matches[0]!r}?"
    if not names:
        return "There are none."
    ellipsis = ", ..." if len(names) > _MAX_LISTED_NAMES else ""
    return f"Choose from: {', '.join(names[:_MAX_LISTED_NAMES])}{ellipsis}."
