"""The data that the service accepts and returns. The API's JSON has the same fields.

Times are seconds since the Unix epoch. Costs are in units of loss, scaled to a range of 0 to 1.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from armful.engine.core.app import Name
from armful.engine.metrics import LossComparison, Savings, Totals
from armful.engine.ports import CommandType

MAX_WAIT_SECONDS = 60

Role = Literal["read", "label", "admin"]
ConfigSource = Literal["file", "apply", "rollback"]
DeviceState = Literal["trouble", "ok", "pinned", "retired"]
DeviceSortKey = Literal["trouble", "device", "group", "last_seen", "picks", "mean_loss", "cost"]
RolloutState = Literal[
    "default", "serving", "shadow", "fallback", "rejected", "idle", "untested", "unsupported"
]
CommandStatus = Literal[
    "selected", "rejected", "queued", "applied", "loading", "loaded", "load_failed"
]
LabelStatus = Literal["accepted", "pending", "duplicate", "conflict", "expired", "invalid"]


class EngineStatus(Struct, kw_only=True):
    """`problems` stop devices from being served. `workers` lists each worker's partitions.

    If no engine is running, `last_problems` are those that the last one reported.
    """

    running: bool
    problems: list[str] = []
    last_problems: list[str] = []
    refused_config: str = ""
    pid: int | None = None
    workers: dict[str, list[int]] | None = None


class Fault(Struct):
    """A problem of one device. `code` is stable, and `message` is for people."""

    code: str
    message: str


class LedgerRecord(Struct, kw_only=True):
    """Totals over all time. `steps` and `loss` cover the labelled steps only."""

    steps: int
    loss: float
    switches: int
    switching_cost: float
    feedback_requests: int
    requesting_cost: float
    spent: float
    spending_cost: float
    cost: float


class DeviceRecord(LedgerRecord, kw_only=True, gc=False):
    """One device. `arms` is the decision, and `hosted` what the device reports as loaded."""

    app: str
    device: str
    kind: str
    policy: str
    last_seen: float
    arms: Sequence[str]
    why: str
    caveat: str
    fault: str
    pinned: Sequence[str]
    unloadable: Sequence[str]
    refused: int
    missing: int
    shed: int
    retired: bool
    group: str
    memory_mb: float | None
    tags: Sequence[str]
    hosted: Sequence[str] | None
    shadow: Sequence[str]
    pick_count: int
    prediction_count: int
    unserved_count: int
    rejected_label_count: int
    label_coverage: float | None
    mean_loss: float | None
    faults: list[Fault]


class DeviceDetail(DeviceRecord, kw_only=True):
    """One device with its current decision message, which holds a staged app's plan."""

    decision: dict[str, Any] | None


class DeviceQuery(Struct, kw_only=True):
    """Filters, order and page of a device list. `device` is an id or else a glob."""

    app: str | None = None
    device: str | None = None
    group: str | None = None
    search: str | None = None
    arm: str | None = None
    state: DeviceState | None = None
    sort: DeviceSortKey = "device"
    descending: bool = False
    offset: int = 0
    limit: int | None = None


class DevicePage(Struct):
    """`total` counts all matches. `next_offset` is null on the last page."""

    devices: list[DeviceRecord]
    total: int
    next_offset: int | None


class AppRecord(LedgerRecord, kw_only=True):
    """Totals over an app's devices. `configured` is false once the app has left the config."""

    app: str
    kind: str
    policy: str
    configured: bool
    default_arm: str | None
    device_count: int
    trouble_count: int
    fault_counts: dict[str, int]
    group_counts: dict[str, int]
    pick_count: int
    prediction_count: int
    label_coverage: float | None


class FleetStatus(Struct):
    """The engine's health, and every app."""

    engine: EngineStatus
    apps: list[AppRecord]


class SavingsReport(Struct, kw_only=True):
    """The cost saved in a period against serving the default arm everywhere."""

    app: str
    default_arm: str | None
    since: float | None
    until: float | None
    savings: Savings
    totals: Totals


class ArmRecord(Struct, kw_only=True):
    """One arm. Device counts are current. The comparisons are with the default arm."""

    name: str
    state: RolloutState
    device_count: int
    serving_device_count: int
    shadow_device_count: int
    failed_device_count: int
    supported_device_count: int
    served_count: int
    traffic_share: float
    comparison: LossComparison
    by_context: dict[str, LossComparison]
    by_group: dict[str, LossComparison]
    can_retire: bool
    retirement_reason: str


class ArmsReport(Struct, kw_only=True):
    """Every configured arm of an app, for a period. `device_count` excludes retired devices."""

    app: str
    default_arm: str | None
    since: float | None
    until: float | None
    device_count: int
    arms: list[ArmRecord]


class SeriesPoint(Struct):
    """The totals of the bucket that begins at `start`."""

    start: int
    totals: Totals


class TimeSeries(Struct):
    """Consecutive buckets of `resolution` seconds, empty ones included."""

    app: str
    resolution: int
    points: list[SeriesPoint]


class TimelineSpan(Struct):
    """Consecutive decisions with the same arms. `end` is null for the current span."""

    start: float
    end: float | None
    arms: list[str]
    shadow: list[str]
    decision_count: int
    served_by_arm: dict[str, int]


class TimelineEvent(Struct):
    """A connection, model load, fault, config change or operator command."""

    at: float
    kind: str
    description: str


class Timeline(Struct):
    """The most recent part of a device's history, oldest first."""

    spans: list[TimelineSpan]
    events: list[TimelineEvent]


class CommandRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    """A command for `device`, an id or else a glob, optionally within `group`.

    `arms` is for `pin`. With `allow_new`, `pin` accepts a device that has not connected yet.
    `wait` is how many seconds to wait for the engine, and for a pin to be loaded.
    """

    command: CommandType
    device: Name
    group: str | None = None
    arms: Annotated[list[Name], Meta(max_length=4096)] = []
    allow_new: bool = False
    dry_run: bool = False
    wait: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] = 5.0


class CommandOutcome(Struct):
    """The result for one device. `hosted` is what it last reported as loaded."""

    device: str
    status: CommandStatus
    reason: str = ""
    hosted: Sequence[str] | None = None


class CommandResult(Struct):
    """One outcome for each selected device."""

    outcomes: list[CommandOutcome]


class LabelResult(Struct, omit_defaults=True, gc=False):
    """The outcome of one label. `prediction_id` is null if the item has no valid one."""

    prediction_id: str | None
    status: LabelStatus
    reason: str = ""


class LabelBatchResult(Struct):
    """One result for each item, in the request's order, and their counts by status."""

    counts: dict[str, int]
    results: list[LabelResult]


class ConfigVersion(Struct):
    """One version of the apps' config."""

    version: int
    at: float
    actor: str
    source: ConfigSource
    digest: str


class ConfigRecord(Struct):
    """The apps in effect, and the retained versions, newest first."""

    version: int
    apps: dict[str, Any]
    versions: list[ConfigVersion]


class ConfigDifference(Struct):
    """A difference in `app`. `key` is empty if the whole app is added or removed."""

    app: str
    key: str
    change: Literal["added", "removed", "changed"]
    old: Any = None
    new: Any = None
    consequence: str = ""


class ConfigChange(Struct):
    """`version` is the one in effect. `applied` is false for a dry run or an identical config."""

    version: int
    applied: bool
    differences: list[ConfigDifference]


class ChangeRecord(Struct):
    """An entry of the change log. `actor` is a token's name, or `local:USER`."""

    id: int
    at: float
    actor: str
    action: str
    app: str | None
    description: str


class TokenRecord(Struct):
    """A token, without its secret."""

    name: str
    role: Role
    created_at: float


class CreatedToken(TokenRecord):
    """A new token. Its secret, `token`, cannot be read again."""

    token: str
