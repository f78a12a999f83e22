"""Resolving the names of policies and losses."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from armful.adapters.policies.installed import Plugin, load_built_in_plugins, load_installed_plugins
from armful.adapters.policies.policy_file import is_policy, load_policy_from_file
from armful.adapters.policies.tracebacks import describe_value
from armful.engine.core.losses import BUILTIN_LOSSES, LossFunction
from armful.engine.protocol.errors import ArmfulError, format_suggestion
from armful.engine.sessions.learner import PolicyType

Category = Literal["policy", "loss"]


def find_policy(name: str) -> PolicyType:
    """Return the policy class for `name`: NAME, PACKAGE:NAME or FILE.py:Class.

    Third-party code is imported into this process. Raises `ArmfulError` if there is no match.
    """
    if is_file_policy(name):
        file, _, class_name = name.rpartition(":")
        return load_policy_from_file(file, class_name)
    policy: PolicyType = _find_installed("policy", name)
    return policy


def find_loss(name: str) -> LossFunction:
    """Return the loss function for `name`: a built-in NAME, a plugin's NAME, or PACKAGE:NAME.

    Third-party code is imported into this process. Raises `ArmfulError` if there is no match.
    """
    loss: LossFunction = _find_installed("loss", name)
    return loss


def is_file_policy(name: str) -> bool:
    """Return whether `name` has the form FILE.py:Class."""
    return ".py:" in name


def is_built_in_policy(name: str) -> bool:
    """Return whether `name` is one of Armful's own policies, without importing any other."""
    return name.removeprefix("armful:") in _get_built_ins("policy")


def resolve_policy_path(name: str, base_directory: Path) -> str:
    """Return `name`, with the path of a policy file made absolute from `base_directory`."""
    if not is_file_policy(name):
        return name
    return str(base_directory.absolute() / Path(name).expanduser())


def get_policy_name(policy: object) -> str:
    """Return the name of `policy`, which is a name or a policy class."""
    if isinstance(policy, str):
        return policy
    if not is_policy(policy):
        raise ArmfulError(
            f"A policy is a name or a subclass of Policy, not {describe_value(policy)}."
        )
    return policy.__name__


def split_name_and_class(policy: str | PolicyType | None) -> tuple[str | None, PolicyType | None]:
    """Return (name, class). The class is None for a name, and both are None for None."""
    if policy is None or isinstance(policy, str):
        return policy, None
    return get_policy_name(policy), policy


def list_installed(category: Category) -> dict[str, tuple[Plugin, Any]]:
    """Return the plugins' policies or losses, by the shortest name that resolves to each."""
    by_name: dict[str, tuple[Plugin, Any]] = {}
    for plugin in load_installed_plugins():
        for name, value in _get_registered(plugin, category).items():
            is_unique = _resolve_name(category, name) is value
            by_name.setdefault(name if is_unique else f"{plugin.package}:{name}", (plugin, value))
    return by_name


def _get_registered(plugin: Plugin, category: Category) -> Mapping[str, Any]:
    return plugin.policies if category == "policy" else plugin.losses


@lru_cache
def _get_built_ins(category: Category) -> Mapping[str, Any]:
    if category == "loss":
        return BUILTIN_LOSSES
    return {name: cls for each in load_built_in_plugins() for name, cls in each.policies.items()}


def _find_installed(category: Category, name: str) -> Any:
    resolved = _resolve_name(category, name)
    if isinstance(resolved, str):
        raise ArmfulError(resolved)
    return resolved


@lru_cache(maxsize=1024)
def _resolve_name(category: Category, qualified_name: str) -> Any:
    """Return the policy or loss, or an error message, so that failures are cached too."""
    # Built-ins take precedence: installing a plugin must not change what a config refers to.
    if built_in := _get_built_ins(category).get(qualified_name):
        return built_in
    package, _, name = qualified_name.rpartition(":")
    matches = {
        id(registered[name]): (f"{plugin.package}:{name}", registered[name])
        for plugin in load_installed_plugins(package)
        if name in (registered := _get_registered(plugin, category))
    }
    if len(matches) > 1:
        choices = " or ".join(choice for choice, _ in matches.values())
        return f"Several plugins have a {category} {name!r}. Say {choices}."
    if matches:
        return matches.popitem()[1][1]
    return _format_missing_error(category, qualified_name)


def _format_missing_error(category: Category, qualified_name: str) -> str:
    if category == "policy" and qualified_name.endswith(".py"):
        return f"Name the class too, as in {qualified_name}:MyPolicy."
    plugins, name = load_installed_plugins(), qualified_name.rpartition(":")[2]
    # A plugin that failed to load registers nothing, but most are named after their policy.
    failed = [plugin for plugin in plugins if plugin.faults]
    same_name = [plugin for plugin in failed if name in (plugin.name, plugin.package)]
    faults = [f"The plugin {each.package} failed: {each.faults[0]}" for each in same_name or failed]
    if same_name:
        return f"The {category} {qualified_name!r} is not available. {' '.join(faults)}"
    known_names = set(_get_built_ins(category)).union(
        *(_get_registered(plugin, category) for plugin in plugins)
    )
    hint = format_suggestion(name, sorted(known_names))
    if Path(qualified_name, "pyproject.toml").is_file():
        hint = f"To use the package in that directory, run: pip install -e ./{qualified_name}"
    return " ".join([f"There is no {category} {qualified_name!r}.", hint, *faults])
