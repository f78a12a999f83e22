"""Migration of a format 1 snapshot to format 2."""

from typing import Any

import msgspec
import numpy as np

from armful.engine.hosting.app import HostingApp
from armful.engine.sessions.app_encoding import decode_app
from armful.engine.sessions.lease import unpack_rows

_RENAMED_FIELDS = {
    "inbox": "deduplicator",
    "announced": "encoded_decision",
    "due": "decision_deadline",
    "refused": "rejected_count",
    "why": "explanation",
    "caveat": "warning",
    "former_arms": "removed_arms",
    "pinned": "pinned_arms",
    "today": "daily_usage",
    "codes": "feedback_codes",
    "heard": "feedback_codes_by_source",
    "former_actions": "removed_actions",
    "first_decision": "first_decision_id",
}
_INVENTORY_FIELDS = {
    "reports_loads": "reports_loads",
    "asked": "requested",
    "paid_for": "charged",
    "uncharged": "uncharged",
    "unloadable": "retry_times",
}


def migrate_format_1(snapshot: bytes) -> bytes:
    """Return the format 2 encoding of the session in `snapshot`, without a header."""
    old = msgspec.msgpack.decode(snapshot)
    new = {_RENAMED_FIELDS.get(name, name): value for name, value in old.items()}
    new["status"] = {"dropped_event_count": old["shed"]}
    new["pick_count"] = max(old["step"], old["ledger"]["steps"])
    if learning := old["learning"]:
        new["policy_state"] = learning["saved"]
        if learning["problem"] != old["problem"]:
            new["policy_problem"] = learning["problem"]
    if old["kind"] == "hosting":
        _migrate_hosting_fields(old, new)
    else:
        new["first_binned_decision_id"] = old["first_decision"]
    new["leases"] = {
        "active": {key: _migrate_lease(lease) for key, lease in old["leases"].items()},
        # Format 1 did not record why the earlier leases were dropped.
        "min_decision_id": min(old["leases"], default=old["decision_id"] + 1),
    }
    return msgspec.msgpack.encode(new)


def _migrate_hosting_fields(old: dict[str, Any], new: dict[str, Any]) -> None:
    new["inventory"] = {name: old[old_name] for old_name, name in _INVENTORY_FIELDS.items()}
    for lease in old["leases"].values():
        arm_count = len(lease["decision"]["arms"])
        lease["rows"] = _insert_columns(lease["rows"], arm_count, [0, -1])
        lease["bought"] = _insert_columns(lease["bought"], len(old["problem"]["arms"]), [0])
    app: HostingApp = decode_app(old["config"], HostingApp)[1]
    for problem in (new["problem"], new.get("policy_problem")):
        if problem:
            problem["versions"] = _migrate_versions(problem, app)


def _migrate_versions(problem: dict[str, Any], app: HostingApp) -> list[str | None]:
    """Return each arm's version, which in format 1 was its sha256 as typed, and never its uri."""
    versions = []
    old_versions = problem["versions"] or [None] * len(problem["arms"])
    for name, sha256 in zip(problem["arms"], old_versions, strict=True):
        arm = app.arms_by_name.get(name)
        versions.append(arm.version if arm and arm.sha256 == sha256 else sha256)
    return versions if any(versions) else []


def _insert_columns(rows: bytes, value_count: int, values: list[int]) -> bytes:
    table = unpack_rows(rows, value_count)
    return np.insert(table, [1] * len(values), values, axis=1).tobytes()


def _migrate_lease(lease: dict[str, Any]) -> list[Any]:
    head = ("decision", "steps", "start", "ended", "picks", "labels", "finalised")
    is_closed, stratum, labelled_offsets = False, None, dict[str, bytes]()
    return [
        *(lease[name] for name in head),
        is_closed,
        stratum,
        labelled_offsets,
        lease["owed"],
        lease["rows"],
        lease["bought"],
    ]
