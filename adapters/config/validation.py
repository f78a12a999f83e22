"""Checking, before a config takes effect, that its apps can run on the stored devices."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping

import structlog

from armful.adapters.policies.validation import ValidatedPolicy, validate_policy
from armful.adapters.policies.worker_process import DEFAULT_LIMITS, WorkerLimits
from armful.engine.core.app import App
from armful.engine.ports import Store, iter_summaries
from armful.engine.protocol.errors import ArmfulError

log = structlog.get_logger()

StoredApps = Callable[[], Awaitable[Collection[tuple[str, str, str]]]]
"""Returns each combination of app, kind and policy that a stored device has."""

_MAX_CONCURRENT_VALIDATIONS = 4  # each third-party policy starts a process


async def validate_apps(
    apps: Mapping[str, App],
    stored_apps: StoredApps,
    get_name_error: Callable[[str], str],
    limits: WorkerLimits = DEFAULT_LIMITS,
    *,
    log_warnings: bool = True,
) -> dict[str, ValidatedPolicy]:
    """Return each app's validated policy, or raise `ArmfulError` for the first invalid app.

    `get_name_error` says why the broker cannot carry a name. Third-party code runs under `limits`.
    """
    stored = await stored_apps()
    semaphore = asyncio.Semaphore(_MAX_CONCURRENT_VALIDATIONS)

    async def validate_app(name: str, app: App) -> ValidatedPolicy:
        if reason := get_name_error(name):
            raise ArmfulError(f"{reason}. Give the app another name.")
        if any(other == name and kind != app.kind for other, kind, _ in stored):
            raise ArmfulError(
                f"its stored devices are not {app.kind} ones. Give the new app a new name."
            )
        allow_missing = (name, app.kind, app.policy) in stored
        async with semaphore:
            return await validate_policy(name, app, allow_missing=allow_missing, limits=limits)

    results = await asyncio.gather(*map(validate_app, apps, apps.values()), return_exceptions=True)
    policies = {}
    for name, result in zip(apps, results, strict=True):
        if isinstance(result, ArmfulError):
            raise ArmfulError(f"[apps.{name}] {result}")
        if isinstance(result, BaseException):
            raise result
        policies[name] = result
    for name, policy in policies.items() if log_warnings else ():
        if reason := policy.load_error:
            log.error("policy missing; its devices keep their decisions", app=name, reason=reason)
        if policy.warning:
            log.warning(policy.warning, app=name)
    return policies


async def scan_apps(store: Store) -> set[tuple[str, str, str]]:
    """Implement `StoredApps` by reading every summary of `store`."""
    return {(each.app, each.kind, each.policy) async for each in iter_summaries(store)}
