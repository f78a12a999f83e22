"""Formatting times and figures for the operator commands."""

import time
from collections.abc import Iterable

from armful.adapters.common.terminal import escape_control_characters

_AGE_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def format_time(timestamp: float) -> str:
    """Return `timestamp`, in seconds since the Unix epoch, as local time with its zone."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(timestamp))


def format_duration(seconds: float) -> str:
    """Return `seconds` rounded down to its largest unit, as in "3 min"."""
    for unit_seconds, unit in _AGE_UNITS:
        if seconds >= unit_seconds:
            return f"{seconds // unit_seconds:.0f} {unit}"
    return "under 1 s"


def format_age(timestamp: float, now: float) -> str:
    """Return how long before `now` `timestamp` was. A `timestamp` of 0 means never."""
    if not timestamp:
        return "never"
    return "now" if now - timestamp < 1 else f"{format_duration(now - timestamp)} ago"


def format_period(since: float | None, until: float | None) -> str:
    """Return a phrase for the period, in which None is an open end."""
    bounds = (("since", since), ("until", until))
    phrases = [f"{word} {format_time(bound)}" for word, bound in bounds if bound is not None]
    return ", ".join(phrases) or "all time"


def format_share(share: float | None) -> str:
    """Return `share`, from 0 to 1, as a percentage. None is a dash."""
    if share is None:
        return "-"
    return f"{share:.0%}" if share in (0, 1) else f"{share:.1%}"


def format_labels(label_count: int, coverage: float | None) -> str:
    """Return `label_count`, with `coverage` as its share of the picks if there are any."""
    share = "" if coverage is None else f" ({format_share(coverage)} of the picks)"
    return f"{label_count:,}{share}"


def print_lines(lines: Iterable[str]) -> None:
    """Print `lines`, with control characters in users' names escaped."""
    print("\n".join(map(escape_control_characters, lines)))
