"""Loading the observers of installed plugins into the engine's process."""

import asyncio
from collections.abc import Callable
from importlib.metadata import EntryPoint
from typing import Any

import structlog

from armful.adapters.policies.installed import (
    get_package_name,
    list_third_party_entry_points,
    load_installed_plugins,
    load_plugin,
)
from armful.adapters.policies.tracebacks import format_plugin_error, make_package_matcher
from armful.adapters.policies.worker_process import (
    DEFAULT_LIMITS,
    WorkerError,
    WorkerLimits,
    WorkerProcess,
)
from armful.engine.ports.observer import Committed
from armful.engine.protocol.errors import ArmfulError

log = structlog.get_logger()

ObserverFunction = Callable[[Committed], object]


async def load_observers(limits: WorkerLimits = DEFAULT_LIMITS) -> list[ObserverFunction]:
    """Return the observers of all installed plugins, and log each plugin that fails.

    Each plugin is first imported in a worker process under `limits`. Only those that have
    observers are then imported into this process.
    """
    entries = list_third_party_entry_points()
    observer_lists = await asyncio.gather(*(_load_from_entry(entry, limits) for entry in entries))
    return [observer for observers in observer_lists for observer in observers]


async def _load_from_entry(entry: EntryPoint, limits: WorkerLimits) -> list[ObserverFunction]:
    package, observers = get_package_name(entry), list[ObserverFunction]()
    try:
        async with WorkerProcess(limits.memory_mb) as worker:
            has_observers, faults = await worker.call(
                _inspect_plugin, package, entry.name, timeout=limits.load_timeout
            )
    except WorkerError as error:
        has_observers, faults = False, [f"its import {error}"]
    if has_observers and (hook := load_plugin(entry).observer_hook):
        try:
            observers = _validate_observers(hook())
        except (Exception, SystemExit) as error:
            faults.append(format_plugin_error(error, make_package_matcher(entry.module)))
    for fault in faults:
        log.error("a plugin failed", package=package, reason=fault)
    return observers


def _inspect_plugin(package: str, name: str) -> tuple[bool, list[str]]:
    plugin = next(each for each in load_installed_plugins(package) if each.name == name)
    return plugin.observer_hook is not None, plugin.faults


def _validate_observers(observers: Any) -> list[ObserverFunction]:
    if not (isinstance(observers, list | tuple) and all(map(callable, observers))):
        raise ArmfulError("armful_observers must return a list of functions")
    return list(observers)
