"""The canonical text of a staged feedback, shared by traces, events and the client."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from math import isfinite
from unicodedata import normalize

START = "start"
"""The source of a round's first feedback, used in place of an action's name."""

MAX_FEEDBACKS = 256
"""The number of distinct feedbacks that each action, and the start, may produce."""
MAX_FEEDBACK_LENGTH = 128

Feedback = str | float | bool | None

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_NUMERIC_WORDS = {"true": 1.0, "false": 0.0} | {
    word: float(word) for word in ("nan", "inf", "-inf", "infinity", "-infinity")
}


def format_bin_name(index: int) -> str:
    """Return the feedback that stands for a number in the bin at `index`."""
    return f"bin{index}"


def normalize_feedback(value: Feedback, edges: Sequence[float] = ()) -> str:
    """Return the text that plans use for `value`, binned at `edges`, or raise ValueError.

    None becomes "". Numeric text counts as a number, because CSV does not distinguish the two.
    """
    if value is None:
        return ""
    if isinstance(value, str):
        text = normalize("NFC", value.strip())
        if len(text) > MAX_FEEDBACK_LENGTH:
            raise ValueError(f"a feedback may have at most {MAX_FEEDBACK_LENGTH} characters")
        text.encode()  # raises for an unpaired surrogate, which could not be sent
        parsed_number = float(text) if _NUMBER.fullmatch(text) else _NUMERIC_WORDS.get(text.lower())
        if parsed_number is None:
            return text
        value = parsed_number
    number = float(value)
    if not isfinite(number):
        raise ValueError(f"a feedback must be text or a finite number, not {number}")
    if edges:
        return format_bin_name(bisect_right(edges, number))
    return str(int(number)) if number.is_integer() and abs(number) < 1e16 else repr(number)


def format_feedback_limit_error(source: str) -> str:
    """Return the error message for a `source` that exceeds `MAX_FEEDBACKS`."""
    return (
        f"{source!r} has given over {MAX_FEEDBACKS} different feedbacks. If they are confidences, "
        "give the app bins, such as bins = [0.5, 0.8, 0.95]."
    )
