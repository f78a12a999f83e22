"""The port through which the engines of a cluster share fleet statistics."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class FleetExchange(Protocol):
    """Each engine overwrites its own absolute totals, so a retry counts nothing twice."""

    async def exchange(self, local: Mapping[str, bytes]) -> Mapping[str, Sequence[bytes]]:
        """Publish this engine's encoded totals by pool, and return those of the other engines.

        The engine calls this about once a second, outside its commit loop, and only once it has
        counted all of its stored devices. `StoreUnavailableError` keeps the previous totals.
        """
