"""The engine, the fleet and one device, as text for a terminal."""

import time
from collections.abc import Sequence

from armful.adapters.cli.formatting import format_age, format_labels, format_share, format_time
from armful.adapters.common.terminal import escape_control_characters, format_count, format_table
from armful.adapters.operations.device_records import get_hosted_arms
from armful.adapters.operations.records import AppRecord, DeviceDetail, DeviceRecord, EngineStatus

_MAX_LISTED_FAULT_COUNT = 5
_FIGURE_HEADER = ["picks", "labelled", "mean loss", "loads", "feedback", "cost"]
_LEGEND = (
    "Mean loss (0 to 1) is over the labelled picks. Cost is their loss plus all other charges."
)


def format_engine(engine: EngineStatus) -> list[str]:
    """Return the lines that describe the engine's health."""
    health = ("; ".join(engine.problems) or "serving") if engine.running else "not running"
    lines = [f"Engine: {health}" + (f" (process {engine.pid})" if engine.pid else "")]
    if engine.last_problems:
        lines.append(f"It last reported: {'; '.join(engine.last_problems)}")
    if engine.workers:
        counts = ", ".join(f"{name} {len(each)}" for name, each in engine.workers.items())
        lines.append(f"Partitions by worker: {counts}")
    if engine.refused_config:
        lines.append(f"The last reload was refused: {engine.refused_config}")
    return list(map(escape_control_characters, lines))


def format_fleet(
    apps: Sequence[AppRecord], devices: Sequence[DeviceRecord], max_line_count: int | None = None
) -> list[str]:
    """Return totals by app, faults, and a line per device.

    If that exceeds `max_line_count`, devices with faults and recent messages come first.
    """
    has_budget = any(app.kind == "staged" for app in apps)
    header = [*_FIGURE_HEADER, *["budget spent"] * has_budget]
    app_rows = [
        [
            app.app,
            app.policy,
            f"{app.device_count:,}",
            f"{app.trouble_count:,}",
            *_format_figures(app, has_budget),
        ]
        for app in apps
    ]
    lines = format_table([["app", "policy", "devices", "with faults", *header], *app_rows], 2)
    lines += [_LEGEND, "", *_format_faults(devices)]
    shown = devices
    if max_line_count and len(devices) > (row_count := max(max_line_count - len(lines) - 2, 1)):
        shown = sorted(devices, key=lambda each: (not each.faults, -each.last_seen))[:row_count]
    now = time.time()
    device_rows = [
        [
            device.app,
            device.device,
            _format_hosted_arms(device),
            format_age(device.last_seen, now),
            _format_state(device),
            *_format_figures(device, has_budget),
        ]
        for device in shown
    ]
    lines += format_table(
        [["app", "device", "hosts", "last seen", "state", *header], *device_rows], 5
    )
    if len(shown) < len(devices):
        lines.append(f"... and {len(devices) - len(shown):,} more. Use --device ID, or --json.")
    return lines


def format_device(device: DeviceDetail) -> list[str]:
    """Return a line for each fact of `device` that has a value."""
    decision, is_hosting = device.decision, device.kind == "hosting"
    hardware = [f"{device.memory_mb:g} MB for models"] if device.memory_mb is not None else []
    facts = [
        ("device", f"{device.device} of {device.app}"),
        ("group", device.group),
        ("hardware", ", ".join([*hardware, *device.tags])),
        ("state", _format_state(device)),
        *(("fault", f"{fault.code}: {fault.message}") for fault in device.faults),
        ("last seen", _format_last_seen(device.last_seen)),
        ("policy", device.policy),
        ("warning", device.caveat),
        ("decision", decision and f"number {decision['id']}, for {decision['steps']:,} picks"),
        ("assigned", _format_arms(device.arms, device.shadow)),
        ("loaded", is_hosting and not device.retired and _format_loaded_arms(device)),
        ("reason", _format_reason(device)),
        ("picks", _format_picks(device)),
        ("labels", format_labels(device.steps, device.label_coverage)),
        (
            "unusable",
            device.rejected_label_count and format_count(device.rejected_label_count, "label"),
        ),
        ("loss", device.steps and f"{device.loss:,.2f} in all, {device.mean_loss:.3f} per label"),
        ("loads", _format_charge(device.switches, "model load", device.switching_cost)),
        ("feedback", _format_charge(device.feedback_requests, "request", device.requesting_cost)),
        ("budget", _format_charge(device.spent, "unit", device.spending_cost)),
        ("cost", f"{device.cost:,.2f}"),
        (
            "events",
            f"{device.refused:,} rejected by the engine, {device.missing:,} missing from the "
            f"sequence, {device.shed:,} dropped from the spool",
        ),
    ]
    return [f"{name:<11}{escape_control_characters(str(value))}" for name, value in facts if value]


def _format_figures(record: AppRecord | DeviceRecord, has_budget: bool) -> list[str]:
    figures = [
        f"{record.pick_count:,}",
        format_share(record.label_coverage),
        f"{record.loss / record.steps:.3f}" if record.steps else "-",
        f"{record.switches:,}",
        f"{record.feedback_requests:,}",
        f"{record.cost:,.1f}",
    ]
    return [*figures, f"{record.spent:,.0f}"] if has_budget else figures


def _format_faults(devices: Sequence[DeviceRecord]) -> list[str]:
    """Return a line for each of the most common faults."""
    names_by_fault: dict[tuple[str, str, str], list[str]] = {}
    for device in devices:
        for fault in device.faults:
            key = (device.app, fault.code, fault.message)
            names_by_fault.setdefault(key, []).append(device.device)
    faults = sorted(names_by_fault.items(), key=lambda item: -len(item[1]))
    lines = []
    for (app, code, message), names in faults[:_MAX_LISTED_FAULT_COUNT]:
        subject = names[0] if len(names) == 1 else f"{len(names):,} devices"
        lines.append(escape_control_characters(f"{code} on {subject} of {app}: {message}"))
    if len(faults) > len(lines):
        lines.append(f"... and {len(faults) - len(lines):,} more faults. Use --trouble --json.")
    return [*lines, ""] if lines else []


def _format_state(device: DeviceRecord) -> str:
    flags = [fault.code for fault in device.faults]
    if device.retired:
        flags.append("retired")
    if device.pinned:
        flags.append("pinned")
    return ", ".join(flags) or "ok"


def _format_arms(arms: Sequence[str], shadow: Sequence[str]) -> str:
    return ", ".join([f"{arm} (shadow)" if arm in shadow else arm for arm in arms])


def _format_hosted_arms(device: DeviceRecord) -> str:
    return _format_arms(get_hosted_arms(device), device.shadow) or "-"


def _format_loaded_arms(device: DeviceRecord) -> str:
    if device.hosted is None:
        return "unknown: the device has not reported it"
    return ", ".join(device.hosted) or "nothing"


def _format_reason(device: DeviceRecord) -> str:
    if not device.pinned:
        return device.why
    reason = f"an operator pinned it to {', '.join(device.pinned)}"
    is_met = all(fault.code != "pin_not_met" for fault in device.faults)
    return reason if is_met else f"{reason}, but it cannot host that"


def _format_picks(device: DeviceRecord) -> str:
    parts = [f"{device.pick_count:,}"]
    if device.prediction_count:
        parts.append(f"{device.prediction_count:,} with recorded predictions")
    if device.unserved_count:
        parts.append(f"another {device.unserved_count:,} found no model")
    return "; ".join(parts)


def _format_last_seen(timestamp: float) -> str:
    age = format_age(timestamp, time.time())
    return f"{age}, at {format_time(timestamp)}" if timestamp else age


def _format_charge(count: float, noun: str, cost: float) -> str:
    return f"{format_count(count, noun)}, at a cost of {cost:,.2f}" if count else ""
