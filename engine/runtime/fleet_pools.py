"""The live totals of fleet statistics: one pool for each app and policy configuration."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from zlib import crc32

import msgspec
from msgspec import Struct

from armful.engine.core.app import App
from armful.engine.core.fleet import ArmKey, FleetStatistics, flatten_arrays
from armful.engine.core.fleet_aggregator import FlatTotal, FleetAggregator
from armful.engine.core.fleet_encoding import (
    decode_contribution,
    decode_statistics,
    encode_statistics,
)


class CountedContribution(Struct, frozen=True, gc=False):
    """A device's encoded contribution, and the pool in which it is counted."""

    pool: str = ""
    data: bytes = b""


def get_pool_name(app_name: str, app: App) -> str:
    """Return the pool of `app`. Statistics of different policies or parameters do not add up."""
    digest = crc32(msgspec.msgpack.encode((app.policy, app.params), order="deterministic"))
    return f"{app_name}/{digest:08x}"


class FleetPools:
    """The contributions of this engine's devices and, in a cluster, the other engines' totals."""

    def __init__(self, is_shared: bool) -> None:
        """`is_shared` keeps the local totals separately, for `encode_local_totals`."""
        self._combined: defaultdict[str, FleetAggregator] = defaultdict(FleetAggregator)
        self._local = defaultdict[str, FleetAggregator](FleetAggregator) if is_shared else None
        self._encoded_local: dict[str, bytes] = {}
        self._remote: Mapping[str, Sequence[bytes]] = {}

    def replace_contribution(self, old: CountedContribution, new: CountedContribution) -> None:
        """Count `new` instead of `old`."""
        for pool in {old.pool, new.pool} - {""}:
            pair = [decode_contribution(c.data) if c.pool == pool else None for c in (old, new)]
            self._combined[pool].update(*pair)
            if self._local is not None:
                self._local[pool].update(*pair)
                self._encoded_local.pop(pool, None)

    def get_statistics(
        self, pool: str, arms: tuple[ArmKey, ...], own: CountedContribution
    ) -> FleetStatistics | None:
        """Return the total of `pool` less the device's `own` part, or None if that is empty."""
        own_data = own.data if own.pool == pool else b""
        aggregator = self._combined.get(pool)
        if aggregator is None or aggregator.device_count <= bool(own_data):
            return None
        return aggregator.get_statistics(arms, decode_contribution(own_data))

    def encode_local_totals(self) -> dict[str, bytes]:
        """Return the total of this engine's devices in each pool, for a `FleetExchange`."""
        for pool, aggregator in (self._local or {}).items():
            if pool not in self._encoded_local:
                total = encode_statistics(aggregator.get_total())
                self._encoded_local[pool] = msgspec.msgpack.encode((aggregator.arms, total))
        return dict(self._encoded_local)

    def replace_remote_totals(self, remote: Mapping[str, Sequence[bytes]]) -> None:
        """Count the other engines' encoded totals `remote` instead of the previous ones."""
        for pool in {*remote, *self._remote}:
            removed = list(self._remote.get(pool, ()))
            for data in remote.get(pool, ()):
                if data in removed:
                    removed.remove(data)
                else:
                    self._combined[pool].add_total(_decode_total(data))
            for data in removed:
                self._combined[pool].add_total(_decode_total(data), -1)
        self._remote = {pool: list(totals) for pool, totals in remote.items()}


@lru_cache(maxsize=32)  # every engine of a worker receives the same totals
def _decode_total(data: bytes) -> FlatTotal:
    arms, encoded = msgspec.msgpack.decode(data, type=tuple[tuple[ArmKey, ...], bytes])
    statistics = decode_statistics(encoded)
    shapes, totals = flatten_arrays(statistics.totals)
    _, counts = flatten_arrays(statistics.counts)
    return FlatTotal(arms, shapes, totals, counts, statistics.device_count)
