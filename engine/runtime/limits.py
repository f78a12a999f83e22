"""An engine's configurable limits."""

from typing import Annotated

from msgspec import Meta, Struct


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    """The limits on the number of devices, and on the age and size of their history."""

    max_devices: Annotated[int, Meta(ge=1)] = 1_000_000
    history_days: Annotated[float, Meta(ge=0, le=1e9)] = 30.0
    history_megabytes: Annotated[float, Meta(ge=0, le=1e12)] = 1024.0
