"""Reporting periods, as operators write them."""

import re
import time
from datetime import UTC, datetime
from typing import NamedTuple

from armful.engine.protocol.errors import ArmfulError

END_OF_TIME = 2**33
DAY_SECONDS = 86400

_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": DAY_SECONDS, "w": 7 * DAY_SECONDS}


class Period(NamedTuple):
    """From `since` to `until`, in seconds since the Unix epoch. None means unbounded."""

    since: float | None = None
    until: float | None = None


ALL_TIME = Period()


def parse_period(since: str | None, until: str | None = None) -> Period:
    """Parse two times, each an age such as `7d`, an ISO 8601 date or time, or Unix seconds.

    A date or time without an offset is in UTC.
    """
    period = Period(_parse_time(since, "since"), _parse_time(until, "until"))
    if period.since is not None and period.until is not None and period.since >= period.until:
        raise ArmfulError(f"since ({since}) must be earlier than until ({until}).")
    return period


def _parse_time(text: str | None, name: str) -> float | None:
    if text is None:
        return None
    text = text.strip()
    age = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([a-z]+)", text)
    if age and age[2] in _UNIT_SECONDS:
        timestamp = time.time() - float(age[1]) * _UNIT_SECONDS[age[2]]
    elif re.fullmatch(r"[0-9]{9,10}(\.[0-9]+)?", text):
        timestamp = float(text)
    else:
        try:
            parsed = datetime.fromisoformat(text)
        except ValueError:
            raise ArmfulError(
                f"{name} must be an age such as 30min, 12h, 7d or 2w, or a date or time such as "
                f"2027-01-31 or 2027-01-31T14:00+01:00, not {text!r:.60}."
            ) from None
        timestamp = parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    return min(max(timestamp, 0.0), END_OF_TIME)
