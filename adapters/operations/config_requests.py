"""Validating a config that comes from a request, which must not name code to load."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from armful.adapters.config.file import parse_config, resolve_policy_paths
from armful.adapters.config.validation import StoredApps, validate_apps
from armful.adapters.operations.config_store import Apps, ConfigFile
from armful.adapters.policies.lookup import is_file_policy
from armful.engine.protocol.errors import ArmfulError


def parse_requested_apps(content: bytes, file: ConfigFile) -> Apps:
    """Return the apps of the TOML `content`, with paths resolved like those of `file`."""
    apps = parse_config(content).apps
    with suppress(RuntimeError):  # from an unknown ~user, which validation then rejects
        apps = resolve_policy_paths(apps, Path(file.directory))
    return apps


async def validate_requested_apps(
    apps: Apps, file: ConfigFile, stored_apps: StoredApps, get_name_error: Callable[[str], str]
) -> None:
    """Like `validate_apps`, but first reject any policy file that the engine's `file` lacks."""
    for name, app in apps.items():
        if is_file_policy(app.policy) and app.policy not in file.policy_files:
            raise ArmfulError(
                f"[apps.{name}] an applied config cannot name a policy file that the engine's own "
                "config file does not name. Add it to that file, or install the policy as a plugin."
            )
    await validate_apps(apps, stored_apps, get_name_error, log_warnings=False)
