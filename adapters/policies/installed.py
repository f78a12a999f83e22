"""Loading installed plugins. Each loads separately, so that a broken one affects no other."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, distribution, entry_points
from typing import Any

import pluggy

from armful.adapters.policies.policy_file import is_policy
from armful.adapters.policies.tracebacks import (
    describe_value,
    format_plugin_error,
    make_package_matcher,
)
from armful.engine.core.losses import LossFunction
from armful.engine.ports import hooks
from armful.engine.protocol.errors import ArmfulError, format_suggestion
from armful.engine.sessions.learner import PolicyType

ENTRY_POINT_GROUP = "armful"

# Commas, dots and colons are separators wherever a name is typed.
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][\w-]*", re.ASCII)
_HOOK_NAMES = [name for name in vars(hooks) if name.startswith("armful_")]


@dataclass
class Plugin:
    """What one entry point registers, and the errors that it raised while loading."""

    name: str
    package: str
    version: str
    policies: dict[str, PolicyType] = field(default_factory=dict)
    losses: dict[str, LossFunction] = field(default_factory=dict)
    observer_hook: Callable[[], Any] | None = None
    """Not called at load time, since only `armful serve` uses observers."""
    faults: list[str] = field(default_factory=list)


@cache
def load_built_in_plugins() -> list[Plugin]:
    """Load Armful's own plugins, without importing third-party code."""
    own_entry_points = distribution("armful").entry_points.select(group=ENTRY_POINT_GROUP)
    return [load_plugin(entry) for entry in own_entry_points]


def load_installed_plugins(package: str = "") -> list[Plugin]:
    """Load the plugins of the distribution `package`, or all plugins if it is empty."""
    built_in = load_built_in_plugins() if package in ("", "armful") else []
    entries = list_third_party_entry_points()
    return built_in + [
        load_plugin(entry) for entry in entries if package in ("", get_package_name(entry))
    ]


@cache
def list_third_party_entry_points() -> list[EntryPoint]:
    """List the entry points of other distributions in a stable order, without importing them."""
    entries = [e for e in entry_points(group=ENTRY_POINT_GROUP) if get_package_name(e) != "armful"]
    return sorted(entries, key=lambda entry: (get_package_name(entry), entry.name))


def get_package_name(entry: EntryPoint) -> str:
    """Return the normalized name of the distribution that declares `entry`."""
    return re.sub(r"[-_.]+", "-", str(entry.dist and entry.dist.name)).lower()


def load_plugin(entry: EntryPoint) -> Plugin:
    """Import `entry` once and call its hooks. Errors are recorded in `Plugin.faults`."""
    version = str(entry.dist and entry.dist.version)
    return _load_plugin(entry.name, entry.value, get_package_name(entry), version)


@cache
def _load_plugin(name: str, target: str, package: str, version: str) -> Plugin:
    plugin, entry = Plugin(name, package, version), EntryPoint(name, target, ENTRY_POINT_GROUP)
    try:
        functions = _find_hook_functions(entry.load())
        policies = _call_registration_hook(functions, "armful_policies", plugin.faults)
        losses = _call_registration_hook(functions, "armful_losses", plugin.faults)
    except (Exception, SystemExit) as error:
        package_matcher = make_package_matcher(target.partition(":")[0].strip())
        plugin.faults.append(format_plugin_error(error, package_matcher))
    else:
        plugin.policies, plugin.losses = policies, losses
        plugin.observer_hook = functions.get("armful_observers")
    return plugin


def _find_hook_functions(module: object) -> dict[str, Callable[..., Any]]:
    # One manager per plugin: a shared hook call drops every result when one plugin raises.
    manager = pluggy.PluginManager(ENTRY_POINT_GROUP)
    manager.add_hookspecs(hooks)
    manager.register(module)
    implementations = {
        name: implementation
        for name, caller in vars(manager.hook).items()
        for implementation in caller.get_hookimpls()
    }
    if not implementations:
        raise ArmfulError(
            "it has no hook. Point its entry point at a module, and decorate armful_policies "
            "there with @armful.hookimpl"
        )
    for name, implementation in implementations.items():
        if name not in _HOOK_NAMES and not implementation.optionalhook:
            raise ArmfulError(f"there is no hook {name!r}. {format_suggestion(name, _HOOK_NAMES)}")
    return {name: implementation.function for name, implementation in implementations.items()}


_VALUE_REQUIREMENTS: dict[str, tuple[Any, str]] = {
    "armful_policies": (is_policy, "a subclass of Policy or StagedPolicy"),
    "armful_losses": (callable, "a function of (prediction, label)"),
}


def _call_registration_hook(
    functions: Mapping[str, Callable[..., Any]], hook_name: str, faults: list[str]
) -> dict[str, Any]:
    """Return the valid items that the hook registers, and append a fault for each invalid one."""
    is_valid, requirement = _VALUE_REQUIREMENTS[hook_name]
    registered = functions.get(hook_name, dict)()
    if not isinstance(registered, Mapping):
        raise ArmfulError(
            f"{hook_name} must return a dict from names to {requirement}, "
            f"not {describe_value(registered)}"
        )
    valid_items = {}
    for name, value in registered.items():
        if not (isinstance(name, str) and _NAME_PATTERN.fullmatch(name)):
            faults.append(f"a name in {hook_name} takes letters, digits, - and _, not {name!r}")
        elif not is_valid(value):
            faults.append(f"{name!r} must be {requirement}, not {describe_value(value)}")
        else:
            valid_items[name] = value
    return valid_items
