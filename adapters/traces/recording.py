"""The options and the result of reading a trace, whatever its format and layout."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TypeVar
from unicodedata import normalize

from armful.adapters.common.options import format_option
from armful.adapters.traces.scale import Scale
from armful.adapters.traces.trace import Trace
from armful.engine.core.losses import LossFunction
from armful.engine.hosting.app import MAX_ARMS
from armful.engine.protocol.errors import ArmfulError, format_suggestion

TraceT = TypeVar("TraceT")

NO_DEVICE = ""


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read_recording`, normalized."""

    scale: Scale
    arms: Sequence[str] | None
    ignore: Sequence[str]
    device: str | None
    columns: dict[str, str]
    """The column that the user named for each role."""
    loss_function: LossFunction | None
    expects_labels: bool


@dataclass(frozen=True)
class Recording:
    name: str
    traces: dict[str, Trace]
    """By device id, all with the same arms. With no device column, the one key is NO_DEVICE."""
    notes: list[str] = field(default_factory=list)
    """What the reader read, left out or assumed, for the user to check."""

    @property
    def arms(self) -> tuple[str, ...]:
        return next(iter(self.traces.values())).arms

    @cached_property
    def steps(self) -> int:
        """The number of steps, summed over all devices."""
        return sum(map(len, self.traces.values()))


def get_only_trace(source: str, traces: dict[str, TraceT]) -> TraceT:
    if len(traces) > 1:
        raise ArmfulError(
            f"{source}: there are several devices. Choose one of {format_names(traces)} with "
            f"{format_option('device')}."
        )
    return next(iter(traces.values()))


def normalize_name(name: str) -> str:
    """Return `name` trimmed and in NFC form, so that names that look equal are equal."""
    return normalize("NFC", name.strip().replace("\xa0", " "))


def matches_pattern(name: str, pattern: str) -> bool:
    """Only * and ? are wildcards, since brackets are common in column names."""
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def expand_patterns(
    source: str, kind: str, patterns: Iterable[str], names: Collection[str]
) -> list[str]:
    """Return the `names` that match, in the order of `patterns`. Each pattern must match one."""
    known, matched = set(names), []
    for pattern in patterns:
        is_glob = "*" in pattern or "?" in pattern
        found = [name for name in names if matches_pattern(name, pattern)] if is_glob else []
        if not found and pattern not in known:
            raise ArmfulError(
                f"{source}: there is no {kind} {pattern!r}. {format_suggestion(pattern, names)}"
            )
        matched += found or [pattern]
    return list(dict.fromkeys(matched))


def check_arm_count(source: str, arm_count: int) -> None:
    if arm_count > MAX_ARMS:
        raise ArmfulError(
            f"{source}: there are over {MAX_ARMS} arms, which is the limit. A trace has a row "
            "for each step and a column for each arm; transpose it if it is the other way round."
        )


def build_empty_error(source: str) -> ArmfulError:
    return ArmfulError(f"{source}: there are no steps. Add a row of losses for each step.")


def format_names(names: Collection[str]) -> str:
    shown = ", ".join(repr(name) for name in list(names)[:6])
    return f"{shown} and {len(names) - 6} more" if len(names) > 6 else shown
