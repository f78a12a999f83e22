"""Combining a config's app, explicit options and a trace's arms into the app to replay."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from armful.adapters.common.options import format_option
from armful.adapters.config.file import read_config
from armful.adapters.traces.read import read_recording
from armful.adapters.traces.recording import (
    Recording,
    expand_patterns,
    format_names,
    matches_pattern,
    normalize_name,
)
from armful.engine.core.app import App, Count, Name
from armful.engine.core.validation import convert_to_struct
from armful.engine.hosting.app import Arm, HostingApp
from armful.engine.protocol.errors import ArmfulError

AppT = TypeVar("AppT", bound=App)

MAX_RUNS = 100_000

# A placeholder until the trace is read, so that a bad option is rejected before a long read.
_UNKNOWN_ARMS = ("\0",)


class RunOptions(Struct, frozen=True):
    """The settings of a replay that are not part of the app."""

    seeds: Annotated[int, Meta(ge=1, le=MAX_RUNS)] = 1
    label_delay: Count = 0
    label_rate: Annotated[float, Meta(ge=0, le=1)] = 1.0
    observe: Literal["hosted", "served"] = "hosted"
    memory_mb: Annotated[float, Meta(gt=0, le=1e12)] | None = None
    device: Name | None = None
    workers: Annotated[int, Meta(ge=1, le=256)] | None = None
    scheduler: str | None = None


class TraceOptions(TypedDict, total=False):
    """The arguments of `replay` and `compare` that describe the trace and its arms."""

    rewards: bool | None
    arms: Sequence[str] | None
    ignore: Sequence[str]
    loss: str | None
    sheet: str | None
    device_column: str | None
    context_column: str | None
    group_column: str | None
    step_column: str | None
    arm_column: str | None
    loss_column: str | None
    prediction_column: str | None
    label_column: str | None
    arm_switch_costs: Mapping[str, float] | None
    arm_sizes_mb: Mapping[str, float] | None
    default_arm: str | None


def build_run_options(**values: Any) -> RunOptions:
    """Return the validated RunOptions. A value of None takes the default."""
    return convert_to_struct(_drop_unset(values), RunOptions, "option")


def load_base_app(config: str | os.PathLike[str] | None, name: str | None) -> App:
    """Return the app `name` of the file `config`, or a default hosting app without a config."""
    if config is not None:
        return read_config(Path(config)).app(name)
    if name is not None:
        raise ArmfulError(f"App {name!r} needs its config file. Add {format_option('config')}.")
    return HostingApp(arms=_UNKNOWN_ARMS)


def override_settings(app: AppT, **changes: Any) -> AppT:
    """Return `app` with the `changes` that are not None, validated as a config is."""
    changes = _drop_unset(changes)
    # One policy's parameters do not apply to another.
    inherited = app.params if changes.get("policy", app.policy) == app.policy else {}
    changes["params"] = {**inherited, **changes.get("params", {})}
    if changes.get("feedback_cost") == "none":
        changes["feedback_cost"] = None
    return convert_to_struct({**msgspec.structs.asdict(app), **changes}, type(app), "option")


def read_trace_for_app(
    app: HostingApp, source: Any, device: str | None, options: TraceOptions
) -> tuple[HostingApp, Recording]:
    """Read the arms of `app` from `source`. Return the app with the trace's arms, and the trace."""
    arguments = _drop_unset(options)
    arm_fields = {
        "switch_cost": arguments.pop("arm_switch_costs", {}),
        "size_mb": arguments.pop("arm_sizes_mb", {}),
    }
    default_arm = arguments.pop("default_arm", app.default_arm)
    ignore = arguments["ignore"] = list(map(str, to_list(arguments.get("ignore", ()))))
    if arms := list(map(str, to_list(arguments.pop("arms", ())))):
        convert_to_struct({"arms": arms}, HostingApp, "option")
    elif app.arms != _UNKNOWN_ARMS:
        arms = [n for n in app.arms_by_name if not any(matches_pattern(n, p) for p in ignore)]
    if "label_column" in arguments:
        arguments.setdefault("loss", app.loss)
    arguments["expects_labels"] = app.loss is not None
    recording = read_recording(
        source, loss_range=app.loss_range, arms=arms or None, device=device, **arguments
    )
    if app.max_switches_per_day is not None or app.max_feedback_per_day is not None:
        recording.notes.append("The app's daily caps are not applied: a trace has no days.")
    arm_configs = _build_arms(app, recording, arm_fields)
    special_arms = {"default_arm": default_arm, "fallback_arm": app.fallback_arm}
    names = {key: normalize_name(str(name)) for key, name in _drop_unset(special_arms).items()}
    expand_patterns(recording.name, "arm", names.values(), recording.arms)
    try:
        return override_settings(app, arms=arm_configs, **names), recording
    except ArmfulError as error:
        raise ArmfulError(f"{recording.name}: {error}") from None


def _build_arms(
    app: HostingApp, recording: Recording, arm_fields: Mapping[str, Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Return each arm's config: that of `app`, updated with `arm_fields`, by field and arm."""
    configured = {normalize_name(n): msgspec.to_builtins(a) for n, a in app.arms_by_name.items()}
    arms = {name: {**configured.get(name, {}), "name": name} for name in recording.arms}
    for field, values in arm_fields.items():
        for pattern, value in values.items():
            try:
                convert_to_struct({"name": "arm", field: value}, Arm, "option")
            except ArmfulError as error:
                reason = str(error).removeprefix(f"{field}: ")
                noun = field.removesuffix("_mb").replace("_", " ")
                raise ArmfulError(f"the {noun} of {pattern!r}: {reason}") from None
            patterns = [normalize_name(str(pattern))]
            for name in expand_patterns(recording.name, "arm", patterns, arms):
                arms[name][field] = value
    return list(arms.values())


def list_memory_budgets(
    app: HostingApp, budgets: Sequence[float | None], capacity: int
) -> list[float | None]:
    """Return `budgets`, in MB. A single one is followed by larger ones, to show what they save.

    These are its double, and the least memory in which any `capacity` arms of `app` fit.
    """
    if budgets == [None]:
        return [None]
    if unsized := [name for name, arm in app.arms_by_name.items() if arm.size_mb is None]:
        raise ArmfulError(
            f"{format_option('memory_mb')} needs each arm's size, and there is none for "
            f"{format_names(unsized)}. Add {format_option('arm_sizes_mb')}, or size_mb in a config."
        )
    budget, *others = budgets
    if others or budget is None:
        return list(dict.fromkeys(budgets))
    sizes = {name: arm.size_mb or 0.0 for name, arm in app.arms_by_name.items()}
    fallback_mb = sizes.pop(app.fallback_arm or "", 0.0)
    full_mb = round(fallback_mb + sum(sorted(sizes.values())[-capacity:]), 9)
    return [budget, *sorted({mb for mb in (min(2 * budget, full_mb), full_mb) if mb > budget})]


def to_list(value: Any) -> list[Any]:
    """Return the items of a collection, or a list of the single `value`."""
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return value.tolist() if isinstance(value, np.ndarray) else list(value)
    return [value]


def _drop_unset(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _to_builtins(value) for name, value in values.items() if value is not None}


def _to_builtins(value: Any) -> Any:
    """Return `value` with NumPy's scalars and arrays as Python's."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _to_builtins(item) for key, item in value.items()}
    return [_to_builtins(item) for item in value] if isinstance(value, list | tuple) else value
