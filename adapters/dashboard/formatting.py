"""Numbers and times as the pages show them. None is a dash."""

import time
from datetime import UTC, datetime

import msgspec

_NO_VALUE = "–"
_DURATION_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


def format_count(count: float, noun: str = "") -> str:
    """Return `count` with thousands separators, and `noun` in the matching number."""
    return f"{count:,.0f} {noun}{'s' * (count != 1)}" if noun else f"{count:,.0f}"


def format_amount(amount: float | None) -> str:
    """Return a cost, with a decimal only while it is below 100."""
    if amount is None:
        return _NO_VALUE
    return f"{amount:z,.{int(abs(amount) < 100)}f}".replace("-", "−")


def format_share(share: float | None) -> str:
    """Return `share`, where 1 is the whole, as a percentage."""
    if share is None:
        return _NO_VALUE
    return "<0.1%" if 0 < share < 0.0005 else f"{share:z.{int(share not in (0, 1))}%}"


def format_loss(loss: float | None, signed: bool = False) -> str:
    """Return a loss per pick or, if `signed`, a difference between two."""
    return _NO_VALUE if loss is None else f"{loss:{'+' * signed}z.3f}".replace("-", "−")


def format_duration(seconds: float | None) -> str:
    """Return `seconds` in the largest unit that it reaches."""
    if seconds is None:
        return _NO_VALUE
    size, unit = next((each for each in _DURATION_UNITS if seconds >= each[0]), (1, "s"))
    return f"{round(seconds / size, int(seconds < 10 * size)):g} {unit}"


def format_age(timestamp: float) -> str:
    """Return how long ago `timestamp` was. A `timestamp` of 0 means never."""
    if not timestamp:
        return "never"
    age = time.time() - timestamp
    return "just now" if age < 5 else f"{format_duration(round(age))} ago"


def format_iso_time(timestamp: float) -> str:
    """Return `timestamp` in ISO 8601, which the page's script converts to local time."""
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def format_setting(value: object) -> str:
    """Return a config value as JSON."""
    if value is None:
        return _NO_VALUE
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
