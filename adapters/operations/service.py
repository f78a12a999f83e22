"""`FleetService`: every operator query and command, for the CLI, the API and the dashboard."""

from collections.abc import AsyncIterator, Sequence
from copy import copy
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
from msgspec.structs import replace

from armful.adapters.common import history
from armful.adapters.operations import change_log, commands, labels, records
from armful.adapters.operations.arm_reports import build_arm_records, load_arm_metrics
from armful.adapters.operations.config_store import Apps, ConfigStore
from armful.adapters.operations.device_queries import (
    is_glob,
    query_devices,
    select_devices,
    summarize_devices,
)
from armful.adapters.operations.device_records import describe_device, describe_device_in_detail
from armful.adapters.operations.documents import JsonDocument
from armful.adapters.operations.errors import ConflictError, NotFoundError
from armful.adapters.operations.metrics_reader import MetricsReader
from armful.adapters.operations.periods import ALL_TIME, Period
from armful.adapters.operations.query_cache import QueryCache
from armful.adapters.operations.records import CommandRequest, DeviceQuery, DeviceRecord
from armful.adapters.operations.state_location import StateLocation
from armful.adapters.operations.timeline import build_timeline
from armful.adapters.operations.tokens import TokenRegistry
from armful.engine.hosting.app import HostingApp
from armful.engine.metrics import compute_totals, estimate_savings
from armful.engine.ports import Store, Summary, iter_summaries
from armful.engine.protocol.errors import ArmfulError, format_suggestion
from armful.engine.runtime.kinds import AnyApp
from armful.engine.runtime.snapshots import restore_session

T = TypeVar("T")


class FleetService:
    """Reads `store`, and changes it only through queues and documents, never through sessions.

    `location` opened `store`. `actor` is recorded in the change log. `environment_token` is an
    admin token that is not stored. Errors are `ArmfulError` and those of `operations.errors`.
    """

    def __init__(
        self,
        store: Store,
        location: StateLocation,
        actor: str = "engine",
        environment_token: str | None = None,
    ) -> None:
        self._store, self._location, self._actor = store, location, actor
        self._tokens = TokenRegistry(store, environment_token)
        self._config = ConfigStore(store)
        self._metrics = MetricsReader(store)
        self._cache = QueryCache()

    def for_actor(self, actor: str) -> Self:
        """Return this service, with its changes recorded under the name `actor`."""
        service = copy(self)
        service._actor = actor
        return service

    async def get_engine_status(self) -> records.EngineStatus:
        """Return the health of the engine, or of a cluster's workers."""
        return await self._location.read_engine_status(self._store)

    async def get_status(self) -> records.FleetStatus:
        """Return the engine's health, and the totals of each configured or stored app."""
        apps, devices = await self._config.get_apps(), await self._find_candidates(None, None)
        totals = summarize_devices(apps, devices)
        return records.FleetStatus(await self.get_engine_status(), totals)

    async def list_devices(self, query: DeviceQuery) -> records.DevicePage:
        """Return the page of devices that `query` describes."""
        return query_devices(await self._find_candidates(query.app, query.device), query)

    async def get_device(self, app: str, device: str) -> records.DeviceDetail:
        """Return one device with its current decision."""
        return describe_device_in_detail(await self._get_summary(app, device))

    async def get_timeline(self, app: str, device: str) -> records.Timeline:
        """Return what the device recently hosted and served, and its notable events."""
        await self._get_summary(app, device)
        compute = partial(build_timeline, self._store, (app, device))
        return await self._cache.get(("timeline", app, device), compute)

    async def iter_history(self, query: DeviceQuery) -> AsyncIterator[bytes]:
        """Yield the history of the devices that match `query`, as JSON Lines."""
        page = await self.list_devices(query)
        yield history.build_history_header()
        for device in page.devices:
            async for line in history.iter_history_lines(self._store, (device.app, device.device)):
                yield line

    async def get_savings(self, app: str, period: Period = ALL_TIME) -> records.SavingsReport:
        """Return the savings, cost, traffic and label coverage of `app` in `period`."""
        settings = await self._get_app(app)
        bucket = await self._metrics.sum_metrics(app, period)
        savings, default_arm = estimate_savings(bucket), getattr(settings, "default_arm", None)
        if not isinstance(settings, HostingApp):
            savings = replace(savings, reason="A staged app has no default arm to compare with.")
        elif default_arm is None and not savings.pick_count:
            savings = replace(savings, reason="The app has no default_arm. Set one in its config.")
        return records.SavingsReport(
            app=app,
            default_arm=default_arm,
            since=period.since,
            until=period.until,
            savings=savings,
            totals=compute_totals(bucket),
        )

    async def get_arms(self, app: str, period: Period = ALL_TIME) -> records.ArmsReport:
        """Return each arm's rollout state now, and its traffic and loss in `period`."""
        settings = await self._get_hosting_app(app, "arms")
        stored = (await self._get_devices_by_app()).get(app, ())
        devices = [device for device in stored if device.last_seen and not device.retired]
        changed_at = await self._config.get_arm_change_times(app)
        metrics = await load_arm_metrics(self._metrics, app, settings, period, changed_at)
        return records.ArmsReport(
            app=app,
            default_arm=settings.default_arm,
            since=period.since,
            until=period.until,
            device_count=len(devices),
            arms=build_arm_records(settings, devices, *metrics),
        )

    async def get_time_series(
        self, app: str, period: Period = ALL_TIME, max_points: int = 120
    ) -> records.TimeSeries:
        """Return cost, traffic and labels of `app` over `period`, in about `max_points` buckets."""
        await self._get_app(app)
        return await self._metrics.get_time_series(app, period, max_points)

    async def submit_labels(self, app: str, items: Sequence[Any]) -> records.LabelBatchResult:
        """Store the valid `items` durably, and return a status and reason for every item."""
        settings = await self._get_hosting_app(app, "predictions to label")
        former_arms = await self._config.get_arm_change_times(app)
        return await labels.submit_labels(self._store, app, settings, former_arms, items)

    async def submit_command(self, app: str, request: CommandRequest) -> records.CommandResult:
        """Pin, release, reset or retire the devices of `app` that `request` selects."""
        request = replace(request, arms=list(dict.fromkeys(request.arms)))
        self._cache.clear()
        outcomes = await self._select_targets(app, request)
        if request.dry_run:
            return records.CommandResult(outcomes)
        description = _describe_command(request, outcomes)
        await change_log.append_change(self._store, self._actor, request.command, description, app)
        queued = await commands.queue_commands(self._store, app, request, outcomes)
        if (await self.get_engine_status()).running:
            await commands.wait_for_commands(self._store, app, request, queued)
        self._cache.clear()
        return records.CommandResult(outcomes)

    async def get_config(self) -> records.ConfigRecord:
        """Return the apps in effect, and the versions that a rollback can restore."""
        return await self._config.get_config()

    async def apply_config(self, content: bytes, *, dry_run: bool = False) -> records.ConfigChange:
        """Replace the apps with those of the config file `content`. Other tables are ignored."""
        from armful.adapters.operations.config_requests import parse_requested_apps

        apps = parse_requested_apps(content, (await self._config.read_served_index()).file)
        return await self._add_config_version(apps, "apply", dry_run)

    async def roll_back_config(
        self, version: int | None = None, *, dry_run: bool = False
    ) -> records.ConfigChange:
        """Restore the apps of `version`, by default the previous one, as a new version."""
        apps = await self._config.get_earlier_apps(version)
        return await self._add_config_version(apps, "rollback", dry_run)

    async def list_changes(
        self, limit: int = 100, before: int | None = None
    ) -> list[records.ChangeRecord]:
        """Return the newest `limit` changes whose id is less than `before`, newest first."""
        return await change_log.list_changes(self._store, limit, before)

    async def authenticate(self, token: str) -> records.TokenRecord | None:
        """Return the name and role of the secret `token`, or None if it is unknown or revoked."""
        return await self._tokens.authenticate(token)

    async def authenticate_hash(self, digest: str) -> records.TokenRecord | None:
        """Like `authenticate`, for the `hash_token` of a token that was presented earlier."""
        return await self._tokens.authenticate_hash(digest)

    def open_document(self, name: str, value_type: type[T]) -> JsonDocument[T]:
        """Return the stored document `name`, for an extension's own state."""
        return JsonDocument(self._store, name, value_type)

    async def list_tokens(self) -> list[records.TokenRecord]:
        """Return the stored tokens, without their secrets."""
        return await self._tokens.list_tokens()

    async def create_token(self, name: str, role: records.Role) -> records.CreatedToken:
        """Create a token. The result holds the only copy of its secret."""
        return await self._tokens.create_token(name, role, self._actor)

    async def revoke_token(self, name: str) -> records.TokenRecord:
        """Delete the token called `name`, and return its record."""
        return await self._tokens.revoke_token(name, self._actor)

    async def write_backup(self, target: Path) -> None:
        """Write a consistent copy of the state to the new state directory `target`."""
        await self._location.write_backup(target)

    async def _get_devices_by_app(self) -> dict[str, list[DeviceRecord]]:
        return await self._cache.get("devices", self._scan_devices)

    async def _scan_devices(self) -> dict[str, list[DeviceRecord]]:
        devices = [describe_device(summary) async for summary in iter_summaries(self._store)]
        devices_by_app: dict[str, list[DeviceRecord]] = {}
        for device in sorted(devices, key=attrgetter("app", "device")):
            devices_by_app.setdefault(device.app, []).append(device)
        return devices_by_app

    async def _find_candidates(self, app: str | None, device: str | None) -> list[DeviceRecord]:
        """Return a superset of the devices that match. An exact id needs no scan."""
        if app and device and (summary := await self._store.get_summary((app, device))):
            return [describe_device(summary)]
        devices = await self._get_devices_by_app()
        if app is None:
            return [each for group in devices.values() for each in group]
        if app not in devices:
            await self._get_app(app)
        return devices.get(app, [])

    async def _get_summary(self, app: str, device: str) -> Summary:
        if summary := await self._store.get_summary((app, device)):
            return summary
        names = [each.device for each in await self._find_candidates(app, None)]
        hint = format_suggestion(device, names)
        raise NotFoundError(f"The state has no device {device!r}. {hint}")

    async def _get_app(self, name: str) -> AnyApp:
        """Return the app's settings. If it is not configured, use those stored with a device."""
        apps = await self._config.get_apps()
        if name in apps:
            return apps[name]
        for summary in await self._store.list_summaries(None, 1, name):
            if stored := await self._store.load((name, summary.device)):
                try:
                    app: AnyApp = restore_session(stored.snapshot).app
                except msgspec.DecodeError:
                    raise ConflictError(
                        f"The stored state of {summary.device!r} is damaged. Restore a backup."
                    ) from None
                return app
        hint = format_suggestion(name, apps or await self._get_devices_by_app())
        raise NotFoundError(f"The state has no app {name!r}. {hint}")

    async def _get_hosting_app(self, name: str, purpose: str) -> HostingApp:
        if not isinstance(app := await self._get_app(name), HostingApp):
            raise ConflictError(f"{name!r} is a staged app, which has no {purpose}.")
        return app

    async def _select_targets(
        self, app: str, request: CommandRequest
    ) -> list[records.CommandOutcome]:
        if request.command != "pin":
            if request.arms or request.allow_new:
                raise ArmfulError(f"arms and allow_new are for pin, not for {request.command}.")
            devices = await self._select_devices(app, request)
            return [records.CommandOutcome(device.device, "selected") for device in devices]
        settings = await self._get_hosting_app(app, "arms to pin")
        commands.validate_pinned_arms(settings, request.arms)
        if request.allow_new and not await self._store.get_summary((app, request.device)):
            commands.validate_new_device(request)
            if error := self._location.get_name_error(self._store, request.device):
                raise ArmfulError(f"{error}.")
            return [records.CommandOutcome(request.device, "selected")]
        try:
            devices = await self._select_devices(app, request)
        except NotFoundError as error:
            if request.group is not None or is_glob(request.device):
                raise
            raise NotFoundError(f"{error} To pin it before it connects, add --allow-new.") from None
        return commands.check_pin_feasibility(settings, request.arms, devices)

    async def _select_devices(self, app: str, request: CommandRequest) -> list[DeviceRecord]:
        candidates = await self._find_candidates(app, request.device)
        matches = select_devices(candidates, request.device, request.group)
        # A glob must not bring retired devices back, as `reset` would.
        if devices := [d for d in matches if not d.retired or d.device == request.device]:
            return devices
        scope = f"the app {app!r}" if request.group is None else f"the group {request.group!r}"
        raise NotFoundError(f"No active device of {scope} matches {request.device!r}.")

    async def _add_config_version(
        self, apps: Apps, source: records.ConfigSource, dry_run: bool
    ) -> records.ConfigChange:
        # Imported late, because the plugin machinery would add 0.1 s to every other command.
        from armful.adapters.operations.config_requests import validate_requested_apps

        async def list_stored_apps() -> set[tuple[str, str, str]]:
            devices = await self._find_candidates(None, None)
            return {(device.app, device.kind, device.policy) for device in devices}

        get_name_error = partial(self._location.get_name_error, self._store)
        file = (await self._config.read_served_index()).file
        await validate_requested_apps(apps, file, list_stored_apps, get_name_error)
        return await self._config.add_version(apps, source, self._actor, dry_run=dry_run)


def _describe_command(request: CommandRequest, outcomes: list[records.CommandOutcome]) -> str:
    names = [outcome.device for outcome in outcomes if outcome.status == "selected"]
    target = request.device
    if names != [request.device]:
        group = "" if request.group is None else f" in group {request.group}"
        target = f"{len(names):,} matching {request.device}{group}"
    return f"{target}: {', '.join(request.arms)}" if request.arms else target
