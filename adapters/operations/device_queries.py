"""Filtering, sorting and totalling device records."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from armful.adapters.operations.device_records import get_hosted_arms
from armful.adapters.operations.errors import NotFoundError
from armful.adapters.operations.records import (
    AppRecord,
    DevicePage,
    DeviceQuery,
    DeviceRecord,
    DeviceSortKey,
    DeviceState,
    LedgerRecord,
)
from armful.engine.protocol.errors import format_suggestion
from armful.engine.runtime.kinds import AnyApp

_STATE_FILTERS: dict[DeviceState, Callable[[DeviceRecord], Any]] = {
    "trouble": attrgetter("faults"),
    "ok": lambda device: not (device.faults or device.retired),
    "pinned": attrgetter("pinned"),
    "retired": attrgetter("retired"),
}
_SORT_KEYS: dict[DeviceSortKey, Callable[[DeviceRecord], Any]] = {
    "trouble": lambda device: (not device.faults, device.retired),
    "device": attrgetter("app", "device"),
    "group": attrgetter("group"),
    "last_seen": attrgetter("last_seen"),
    "picks": attrgetter("pick_count"),
    "mean_loss": lambda device: device.mean_loss or 0.0,
    "cost": attrgetter("cost"),
}


def is_glob(text: str) -> bool:
    """Return whether `text` contains a glob character."""
    return any(character in text for character in "*?[")


def select_devices(
    devices: list[DeviceRecord], device: str | None, group: str | None
) -> list[DeviceRecord]:
    """Return those of `devices` that are in `group` and match `device`, an id or else a glob.

    Raises `NotFoundError` for an unknown group, or an unknown id that is no glob.
    """
    if group is not None and group not in (groups := {each.group: None for each in devices}):
        hint = format_suggestion(group, filter(None, groups))
        raise NotFoundError(f"No device is in the group {group!r}. {hint}")
    if device is not None:
        if exact_matches := [each for each in devices if each.device == device]:
            devices = exact_matches
        elif is_glob(device):
            match = re.compile(fnmatch.translate(device)).match
            devices = [each for each in devices if match(each.device)]
        else:
            hint = format_suggestion(device, {each.device: None for each in devices})
            raise NotFoundError(f"The state has no device {device!r}. {hint}")
    return devices if group is None else [each for each in devices if each.group == group]


def query_devices(devices: list[DeviceRecord], query: DeviceQuery) -> DevicePage:
    """Apply `query` to `devices`, whose order breaks ties. It does not filter by app."""
    devices = select_devices(devices, query.device, query.group)
    if query.state:
        devices = list(filter(_STATE_FILTERS[query.state], devices))
    if query.arm is not None:
        devices = [device for device in devices if query.arm in get_hosted_arms(device)]
    if text := (query.search or "").strip().casefold():
        devices = [device for device in devices if text in _build_search_text(device)]
    devices = sorted(devices, key=_SORT_KEYS[query.sort], reverse=query.descending)
    end = len(devices) if query.limit is None else query.offset + query.limit
    next_offset = end if end < len(devices) else None
    return DevicePage(devices[query.offset : end], len(devices), next_offset)


def summarize_devices(
    apps: Mapping[str, AnyApp], devices: Iterable[DeviceRecord]
) -> list[AppRecord]:
    """Return the totals of `devices` by app. The configured `apps` are listed even if empty."""
    devices_by_app: dict[str, list[DeviceRecord]] = {name: [] for name in apps}
    for device in devices:
        devices_by_app.setdefault(device.app, []).append(device)
    return [
        _summarize_app(name, apps.get(name), devices_by_app[name])
        for name in sorted(devices_by_app)
    ]


def _summarize_app(name: str, app: AnyApp | None, devices: Sequence[DeviceRecord]) -> AppRecord:
    summed_fields = (*LedgerRecord.__struct_fields__, "pick_count", "prediction_count")
    sums = {field: sum(map(attrgetter(field), devices)) for field in summed_fields}
    settings = app or devices[0]
    return AppRecord(
        app=name,
        kind=settings.kind,
        policy=settings.policy,
        configured=app is not None,
        default_arm=getattr(app, "default_arm", None),
        device_count=len(devices),
        trouble_count=sum(bool(device.faults) for device in devices),
        fault_counts=Counter(fault.code for device in devices for fault in device.faults),
        group_counts=Counter(device.group for device in devices if device.group),
        label_coverage=sums["steps"] / sums["pick_count"] if sums["pick_count"] else None,
        **sums,
    )


def _build_search_text(device: DeviceRecord) -> str:
    codes = [fault.code for fault in device.faults]
    fields = (device.device, device.group, *device.tags, *get_hosted_arms(device), *codes)
    return "\n".join(fields).casefold()
