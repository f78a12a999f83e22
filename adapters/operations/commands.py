"""Checking operator commands, queueing them in the store, and observing their effect."""

import asyncio
import time
from collections.abc import Sequence
from functools import cache, partial

from armful.adapters.operations.device_queries import is_glob
from armful.adapters.operations.device_records import find_unmet_pins
from armful.adapters.operations.errors import ConflictError
from armful.adapters.operations.records import CommandOutcome, CommandRequest, DeviceRecord
from armful.engine.hosting.app import HostingApp
from armful.engine.ports import OperatorCommand, Store, Summary
from armful.engine.protocol.errors import ArmfulError, NoFeasibleArmError, format_suggestion
from armful.engine.protocol.topics import validate_topic_level

_POLL_SECONDS = 0.05


def validate_pinned_arms(app: HostingApp, arms: Sequence[str]) -> None:
    """Raise `ArmfulError` unless a device without memory or tag limits could host `arms`."""
    if not arms:
        raise ArmfulError("A pin needs at least one arm.")
    for arm in arms:
        if arm not in app.arms_by_name:
            hint = format_suggestion(arm, app.arms_by_name)
            raise ArmfulError(f"The app has no arm {arm!r}. {hint}")
    if _find_pin_obstacle(app, arms, None, None):
        raise ArmfulError(f"The app's capacity is {app.capacity}. Pin at most that many arms.")


def validate_new_device(request: CommandRequest) -> None:
    """Raise `ArmfulError` unless `request` names one valid device id."""
    if request.group is not None or is_glob(request.device):
        raise ArmfulError("A device that has not connected needs its exact id, and no group.")
    validate_topic_level(request.device, "a device's id")


def check_pin_feasibility(
    app: HostingApp, arms: Sequence[str], devices: Sequence[DeviceRecord]
) -> list[CommandOutcome]:
    """Mark each of `devices` as selected or rejected. Raises `ConflictError` if none is left."""
    find_obstacle = cache(partial(_find_pin_obstacle, app, arms))
    outcomes = []
    for device in devices:
        reason = find_obstacle(device.memory_mb, tuple(device.tags) if device.last_seen else None)
        outcomes.append(CommandOutcome(device.device, "rejected" if reason else "selected", reason))
    if all(outcome.reason for outcome in outcomes):
        raise ConflictError(f"Cannot pin {outcomes[0].device!r}: {outcomes[0].reason}")
    return outcomes


async def queue_commands(
    store: Store, app: str, request: CommandRequest, outcomes: Sequence[CommandOutcome]
) -> dict[int, CommandOutcome]:
    """Queue `request` for each selected device. Return their outcomes by command id."""
    queued = {}
    for outcome in outcomes:
        if outcome.status == "selected":
            command = OperatorCommand(app, outcome.device, request.command, request.arms)
            queued[await store.submit_command(command)] = outcome
            outcome.status = "queued"
            await asyncio.sleep(0)  # a SQLite call never suspends, and other requests wait
    return queued


async def wait_for_commands(
    store: Store, app: str, request: CommandRequest, queued: dict[int, CommandOutcome]
) -> None:
    """Update the `queued` outcomes until all are final, or for `request.wait` seconds."""
    deadline = time.monotonic() + request.wait
    while True:
        started_at = time.monotonic()
        waiting_ids = {command.id for command in await store.list_commands()}
        for command_id, outcome in queued.items():
            if command_id not in waiting_ids:
                outcome.status = "applied"
                if request.command == "pin":
                    _update_pin_outcome(outcome, await store.get_summary((app, outcome.device)))
        queued = {id_: each for id_, each in queued.items() if each.status in ("queued", "loading")}
        if not queued or (now := time.monotonic()) >= deadline:
            return
        await asyncio.sleep(min(_POLL_SECONDS + 4 * (now - started_at), deadline - now))


def _update_pin_outcome(outcome: CommandOutcome, summary: Summary | None) -> None:
    outcome.reason = ""
    if summary is None:
        outcome.status, outcome.reason = "rejected", "the engine's log has the cause"
        return
    outcome.hosted = summary.hosted
    if not summary.last_seen:
        outcome.reason = "the device has not connected yet"
    elif unmet := find_unmet_pins(summary):
        outcome.status = "load_failed"
        outcome.reason = f"cannot load {', '.join(unmet)}; the device's log has the cause"
    elif summary.hosted is None:
        outcome.reason = "the device does not report which models it has loaded"
    elif missing := [arm for arm in summary.pinned if arm not in summary.hosted]:
        outcome.status, outcome.reason = "loading", f"waiting for {', '.join(missing)}"
    else:
        outcome.status = "loaded"


def _find_pin_obstacle(
    app: HostingApp, arms: Sequence[str], memory_mb: float | None, tags: Sequence[str] | None
) -> str:
    try:
        problem = app.build_problem(memory_mb=memory_mb, tags=tags)
    except NoFeasibleArmError as error:
        return str(error)
    indices = [problem.arm_indices[arm] for arm in arms if arm in problem.arm_indices]
    if len(indices) == len(arms) and problem.is_feasible(indices):
        return ""
    for arm in map(app.arms_by_name.__getitem__, arms):
        if not arm.is_supported(None, tags):
            return (
                f"{arm.name!r} requires {list(arm.requires)}, and its tags are {[*(tags or ())]}."
            )
    names = dict.fromkeys(filter(None, [*arms, app.fallback_arm]))
    size_mb = sum(app.arms_by_name[name].size_mb or 0.0 for name in names)
    return f"{', '.join(names)} need {size_mb:g} MB, and its memory_mb is {memory_mb or 0:g}."
