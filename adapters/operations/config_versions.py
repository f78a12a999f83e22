"""Which version of the apps' config is in effect on a running engine.

The latest change wins. `apply` and a rollback add a version, which outlasts restarts. The config
file adds a version only when its apps differ from those that the engine last read from it.
"""

from collections.abc import Mapping
from pathlib import Path

import structlog

from armful.adapters.operations.config_store import (
    Apps,
    ConfigFile,
    ConfigIndex,
    ConfigStore,
    compute_digest,
)
from armful.adapters.policies.lookup import is_file_policy
from armful.engine.ports import Store, StoreUnavailableError
from armful.engine.runtime.kinds import AnyApp

log = structlog.get_logger()


class ConfigTracker:
    """Tells a running engine which apps are in effect."""

    def __init__(self, store: Store) -> None:
        self._config = ConfigStore(store)
        self._file_apps: Apps = {}
        self._unregistered_directory: Path | None = None
        self._version = 0

    async def register_file(self, apps: Mapping[str, AnyApp], directory: Path) -> Apps:
        """Note the validated `apps` of the config file in `directory`. Return the apps in effect.

        If the store is unavailable, `poll` repeats the attempt.
        """
        self._file_apps, self._unregistered_directory = dict(apps), directory
        self._version = 0
        return await self.poll() or self._file_apps

    async def poll(self) -> Apps | None:
        """Return the apps of a version that this engine has not seen, or None."""
        try:
            index = await self._config.read_index()
            if self._unregistered_directory is not None:
                index = await self._register_file(index, self._unregistered_directory)
                self._unregistered_directory = None
            if (version := index.version) == self._version:
                return None
            # A worker whose file differs from the latest one keeps its apps, and `status` says so.
            apps = (
                await self._config.load_current_apps(index) if await self._has_file(index) else None
            )
        except StoreUnavailableError:
            return None
        self._version = version
        return apps

    async def _register_file(self, index: ConfigIndex, directory: Path) -> ConfigIndex:
        apps = self._file_apps
        latest = index.versions[-1] if index.versions else None
        if await self._has_file(index):
            if latest and latest.source != "file":
                log.info("the applied config stays in effect", version=latest.version)
            return index
        policy_files = [app.policy for app in apps.values() if is_file_policy(app.policy)]
        file = ConfigFile(compute_digest(apps), str(directory.absolute()), policy_files)
        change = await self._config.add_version(apps, "file", "config file", file=file)
        if change.applied and latest and latest.source != "file":
            log.warning("the edited config file replaces an applied config", version=latest.version)
        return await self._config.read_index()

    async def _has_file(self, index: ConfigIndex) -> bool:
        """Compare decoded apps, so that a key that an upgrade adds does not count as an edit."""
        if not index.file.digest:
            return False
        stored_apps = await self._config.load_apps(index.file.digest)
        return compute_digest(stored_apps) == compute_digest(self._file_apps)
