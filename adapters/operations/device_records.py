"""Converting a device's stored summary to the record that users see."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict

from armful.adapters.operations.records import DeviceDetail, DeviceRecord, Fault, LedgerRecord
from armful.engine.core.ledger import Ledger
from armful.engine.ports import Summary

COLUMNS = tuple(dict.fromkeys(("app", "device", *DeviceRecord.__struct_fields__)))
"""The order of a device's fields in CSV."""

_DUPLICATE_ID_FAULT_SECONDS = 3600.0


def build_ledger_record(ledger: Ledger) -> dict[str, Any]:
    """Return the fields of `LedgerRecord` for `ledger`."""
    return {name: getattr(ledger, name) for name in LedgerRecord.__struct_fields__}


def describe_device(summary: Summary) -> DeviceRecord:
    """Return the record of the device whose stored state is `summary`."""
    ledger = summary.ledger
    # A device that only reports losses may not count its picks.
    pick_count = max(summary.pick_count, summary.prediction_count, ledger.steps)
    return DeviceRecord(
        app=summary.app,
        device=summary.device,
        kind=summary.kind,
        policy=summary.policy,
        last_seen=summary.last_seen,
        arms=summary.arms,
        why=summary.explanation,
        caveat=summary.caveat,
        fault=summary.fault,
        pinned=summary.pinned,
        unloadable=summary.unloadable,
        refused=summary.rejected_count,
        missing=summary.missing_count,
        shed=summary.shed,
        retired=summary.retired,
        group=summary.group,
        memory_mb=summary.memory_mb,
        tags=summary.tags,
        hosted=summary.hosted,
        shadow=summary.shadow,
        prediction_count=summary.prediction_count,
        unserved_count=summary.unserved_count,
        rejected_label_count=summary.rejected_label_count,
        steps=ledger.steps,
        loss=ledger.loss,
        switches=ledger.switches,
        switching_cost=ledger.switching_cost,
        feedback_requests=ledger.feedback_requests,
        requesting_cost=ledger.requesting_cost,
        spent=ledger.spent,
        spending_cost=ledger.spending_cost,
        cost=ledger.cost,
        pick_count=pick_count,
        label_coverage=ledger.steps / pick_count if pick_count else None,
        mean_loss=ledger.loss / ledger.steps if ledger.steps else None,
        faults=[] if summary.retired else _find_faults(summary),
    )


def describe_device_in_detail(summary: Summary) -> DeviceDetail:
    """Return the device's record together with its current decision message."""
    decision = msgspec.json.decode(summary.decision or b"null")
    return DeviceDetail(**asdict(describe_device(summary)), decision=decision)


def build_device_record(summary: Summary) -> dict[str, Any]:
    """Return the device's entry of `armful status --json`, as a dict."""
    return asdict(describe_device(summary))


def get_hosted_arms(device: DeviceRecord) -> Sequence[str]:
    """Return the arms that `device` reports as loaded or, if it reports none, its decision's."""
    if device.retired or not device.last_seen:
        return ()
    return device.arms if device.hosted is None else device.hosted


def find_unmet_pins(device: Summary | DeviceRecord) -> list[str]:
    """Return the pinned arms that failed to load, or that the device's decision cannot hold."""
    return [arm for arm in device.pinned if arm in device.unloadable or arm not in device.arms]


def _find_faults(summary: Summary) -> list[Fault]:
    faults = []
    if summary.fault:
        code = "policy_fault" if summary.has_feasible_arm else "no_feasible_arm"
        faults.append(Fault(code, summary.fault))
    if summary.unloadable:
        arms = ", ".join(summary.unloadable)
        faults.append(Fault("load_failed", f"cannot load {arms}; the device's log has the cause"))
    if summary.pinned and (unmet := find_unmet_pins(summary)):
        faults.append(Fault("pin_not_met", f"pinned to {', '.join(unmet)}, which it cannot host"))
    if summary.unserved_count and summary.hosted is not None and not summary.hosted:
        faults.append(Fault("no_model", "no model is loaded, so picks return None"))
    if summary.device_fault:
        faults.append(Fault("device_fault", summary.device_fault))
    detected_at = summary.duplicate_id_time
    if detected_at and time.time() - detected_at < _DUPLICATE_ID_FAULT_SECONDS:
        faults.append(Fault("duplicate_id", "two processes use this device id; give each its own"))
    if summary.label_error:
        faults.append(Fault("label_error", summary.label_error))
    if summary.shed:
        faults.append(Fault("events_dropped", f"dropped {summary.shed:,} events from a full spool"))
    return faults
