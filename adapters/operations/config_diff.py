"""The differences between two versions of the apps' config."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from armful.adapters.operations.records import ConfigDifference
from armful.engine.hosting.app import HostingApp
from armful.engine.runtime.kinds import AnyApp

_LEARNING_RESTARTS = "every device of the app restarts its learning"
_CONSEQUENCES = dict.fromkeys(("policy", "params", "seed"), _LEARNING_RESTARTS) | {
    "default_arm": "savings are measured against this arm",
}
_APP_REMOVED = "its devices get unknown_app and spool their events; their state is kept"
_NEW_VERSION = "a new version of the arm, which is evaluated as a new arm"


def compare_apps(old: Mapping[str, AnyApp], new: Mapping[str, AnyApp]) -> list[ConfigDifference]:
    """Return one difference for each app, arm or key whose value differs, defaults included."""
    differences = []
    for name in {**old, **new}:
        if name not in new:
            differences.append(ConfigDifference(name, "", "removed", consequence=_APP_REMOVED))
        elif name not in old:
            differences.append(ConfigDifference(name, "", "added"))
        else:
            differences += _compare_app(name, old[name], new[name])
    return differences


def find_replaced_arms(
    old: Mapping[str, AnyApp], new: Mapping[str, AnyApp]
) -> Iterator[tuple[str, str]]:
    """Yield the app and name of each arm that `new` drops or gives another version."""
    for name, app in new.items():
        if isinstance(app, HostingApp) and isinstance(old_app := old.get(name), HostingApp):
            for arm in old_app.arms_by_name.values():
                new_arm = app.arms_by_name.get(arm.name)
                if new_arm is None or new_arm.version != arm.version:
                    yield name, arm.name


def format_difference(difference: ConfigDifference) -> str:
    """Return one line, such as `~ cams capacity: 2 -> 3`."""
    sign = {"added": "+", "removed": "-", "changed": "~"}[difference.change]
    line = f"{sign} {difference.app} {difference.key}".rstrip()
    if difference.change == "changed":
        line += f": {_format_value(difference.old)} -> {_format_value(difference.new)}"
    elif difference.new:
        line += f": {_format_value(difference.new)}"
    return f"{line} ({difference.consequence})" if difference.consequence else line


def _compare_app(name: str, old: AnyApp, new: AnyApp) -> Iterator[ConfigDifference]:
    old_values, new_values = _get_values(old, "arms"), _get_values(new, "arms")
    for key in {**old_values, **new_values}:
        if (before := old_values.get(key)) != (after := new_values.get(key)):
            yield ConfigDifference(name, key, "changed", before, after, _CONSEQUENCES.get(key, ""))
    if isinstance(old, HostingApp) and isinstance(new, HostingApp):
        yield from _compare_arms(name, old, new)


def _compare_arms(name: str, old: HostingApp, new: HostingApp) -> Iterator[ConfigDifference]:
    old_arms, new_arms = old.arms_by_name, new.arms_by_name
    for arm in {**old_arms, **new_arms}:
        if arm not in new_arms:
            yield ConfigDifference(name, f"arms.{arm}", "removed")
            continue
        new_values = _get_values(new_arms[arm], "name")
        if arm not in old_arms:
            yield ConfigDifference(name, f"arms.{arm}", "added", new=new_values)
            continue
        old_values = _get_values(old_arms[arm], "name")
        is_replaced = old_arms[arm].version != new_arms[arm].version
        for key in {**old_values, **new_values}:
            if (before := old_values.get(key)) != (after := new_values.get(key)):
                consequence = _NEW_VERSION if is_replaced and key in ("uri", "sha256") else ""
                key_path = f"arms.{arm}.{key}"
                yield ConfigDifference(name, key_path, "changed", before, after, consequence)
    old_order = [arm for arm in old_arms if arm in new_arms]
    if old_order != (new_order := [arm for arm in new_arms if arm in old_arms]):
        yield ConfigDifference(name, "arms", "changed", old_order, new_order)


def _get_values(struct: msgspec.Struct, excluded_key: str) -> dict[str, Any]:
    values: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(struct))
    values.pop(excluded_key, None)
    return values


def _format_value(value: Any) -> str:
    return "unset" if value is None else msgspec.json.encode(value).decode()
