"""Which models occupy a device's memory, and which must leave before another can load. No I/O."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from math import fsum, inf
from typing import Any

from armful.adapters.client.local_model import LocalModel, ModelFile
from armful.engine.protocol.messages import Model

_MEMORY_TOLERANCE_MB = 1e-6


class State(Enum):
    """A model passes through these in order. Only DRAINING can return to LOADED."""

    FETCHING = auto()
    FETCHED = auto()
    LOADING = auto()
    LOADED = auto()
    DRAINING = auto()
    """No new pick gets it, and outstanding picks still use it."""
    UNLOADING = auto()


class UsageToken:
    """Every pick that uses a model holds a reference to its token until the pick is released.

    The loader watches a weak reference, so tracking costs a pick nothing, and a pick that is
    dropped without a report is released too.
    """

    __slots__ = ("__weakref__",)


@dataclass(frozen=True)
class Target:
    """The models to hold, in loading order, and the limits that apply during a swap."""

    models: Sequence[Model] = ()
    capacity: int = 0
    fallback: str | None = None
    sizes_mb: Mapping[str, float] = field(default_factory=dict)
    is_preloaded: bool = False
    """The models come from the `arms` option, not from a decision."""


@dataclass(eq=False)
class Resident:
    """One model version on its way into or out of memory."""

    model: Model
    file: ModelFile
    arm: LocalModel
    state: State
    is_preloaded: bool
    size_mb: float = 0.0
    takes_slot: bool = True
    value: Any = None
    """What `load` returned."""
    token: UsageToken | None = None
    get_weak_token: Callable[[], UsageToken | None] = lambda: None
    unwanted_since: float = inf
    serve_rank: float = inf
    """The order in which it serves while a new decision loads. Infinite if it must not serve."""

    def provides(self, model: Model) -> bool:
        return self.model == model or (self.is_preloaded and is_same_version(self.model, model))


def is_same_version(preloaded: Model, model: Model) -> bool:
    """Whether a model that was on the device already is `model`. Its `uri` may be unknown."""
    is_same_file = preloaded.sha256 == model.sha256 and preloaded.uri in (None, model.uri)
    return preloaded.name == model.name and is_same_file


def fits_slots(residents: Iterable[Resident], slot_count: int) -> bool:
    return sum(resident.takes_slot for resident in residents) <= slot_count


def fits_memory(residents: Iterable[Resident], memory_mb: float | None) -> bool:
    total_mb = fsum(resident.size_mb for resident in residents)
    return memory_mb is None or total_mb <= memory_mb + _MEMORY_TOLERANCE_MB


def plan_evictions(
    required: Sequence[Resident],
    surplus: Sequence[Resident],
    slot_count: int,
    memory_mb: float | None,
) -> list[Resident]:
    """Return those of `surplus` that do not fit beside `required`. The best to serve stay."""
    kept, evictions = list(required), []
    for resident in sorted(surplus, key=lambda each: each.serve_rank):
        candidates = [*kept, resident]
        if fits_slots(candidates, slot_count) and fits_memory(candidates, memory_mb):
            kept.append(resident)
        else:
            evictions.append(resident)
    return evictions
