"""Numbered versions of the apps' config, kept in the store."""

import hashlib
import time
from dataclasses import dataclass, field

import msgspec

from armful.adapters.operations.change_log import append_change
from armful.adapters.operations.config_diff import (
    compare_apps,
    find_replaced_arms,
    format_difference,
)
from armful.adapters.operations.documents import JsonDocument
from armful.adapters.operations.errors import ConflictError, NotFoundError
from armful.adapters.operations.records import (
    ConfigChange,
    ConfigRecord,
    ConfigSource,
    ConfigVersion,
)
from armful.engine.ports import Store, StoreUnavailableError
from armful.engine.runtime.kinds import AnyApp

MAX_VERSION_COUNT = 100

Apps = dict[str, AnyApp]


@dataclass
class ConfigFile:
    """The engine's config file, as it was last read."""

    digest: str = ""
    directory: str = ""
    policy_files: list[str] = field(default_factory=list)


@dataclass
class ConfigIndex:
    """The document `config`. Each version's apps are in the document `config/DIGEST`."""

    file: ConfigFile = field(default_factory=ConfigFile)
    versions: list[ConfigVersion] = field(default_factory=list)
    arm_change_times: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def version(self) -> int:
        """The number of the current version, or 0 if there is none."""
        return self.versions[-1].version if self.versions else 0


class ConfigStore:
    """Reads and appends the versions in `store`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cached_apps: tuple[str, Apps] = ("", {})

    async def get_apps(self) -> Apps:
        """Return the apps in effect. A state that no current engine has served has none."""
        return await self.load_current_apps(await self.read_index())

    async def get_config(self) -> ConfigRecord:
        """Return the apps in effect, and the retained versions, newest first."""
        index = await self.read_index()
        apps = msgspec.to_builtins(await self.load_current_apps(index))
        return ConfigRecord(index.version, apps, index.versions[::-1])

    async def get_arm_change_times(self, app: str) -> dict[str, float]:
        """Return when each arm of `app` last got another model file or left the config."""
        return (await self.read_index()).arm_change_times.get(app, {})

    async def get_earlier_apps(self, version: int | None) -> Apps:
        """Return the apps of `version`, by default the one before the current version."""
        index = await self.read_served_index()
        digests = {each.version: each.digest for each in index.versions}
        if version is None and len(digests) == 1:
            raise ConflictError("There is no earlier version of the config to roll back to.")
        version = max(digests) - 1 if version is None else version
        if version not in digests:
            raise NotFoundError(
                f"There is no config version {version}. "
                f"The state holds versions {min(digests)} to {max(digests)}."
            )
        return await self.load_apps(digests[version])

    async def add_version(
        self,
        apps: Apps,
        source: ConfigSource,
        actor: str,
        *,
        dry_run: bool = False,
        file: ConfigFile | None = None,
    ) -> ConfigChange:
        """Make the validated `apps` the current version, unless nothing differs or `dry_run`.

        `file` describes the config file, if `apps` come from it.
        """
        document = JsonDocument(self._store, "config", ConfigIndex)
        async for stored in document.read_until_written():
            index = stored or ConfigIndex()
            current_apps = await self.load_current_apps(index)
            differences = compare_apps(current_apps, apps)
            if dry_run or not (differences or file):
                return ConfigChange(index.version, False, differences)
            digest = await self._save_apps(apps)
            if differences:
                number = index.version + 1
                index.versions.append(ConfigVersion(number, time.time(), actor, source, digest))
            for app, arm in find_replaced_arms(current_apps, apps):
                index.arm_change_times.setdefault(app, {})[arm] = time.time()
            index.file, index.versions = file or index.file, index.versions[-MAX_VERSION_COUNT:]
            if await document.write(index):
                break
        number = index.version
        if differences:
            description = f"version {number}: {'; '.join(map(format_difference, differences))}"
            await append_change(self._store, actor, f"config_{source}", description)
        return ConfigChange(number, bool(differences), differences)

    async def read_index(self) -> ConfigIndex:
        """Return the index, which is empty before an engine has registered its config file."""
        return await JsonDocument(self._store, "config", ConfigIndex).read() or ConfigIndex()

    async def read_served_index(self) -> ConfigIndex:
        """Return the index, or raise `ConflictError` if it is empty."""
        if not (index := await self.read_index()).versions:
            raise ConflictError("The state holds no config yet. Run `armful serve` on it first.")
        return index

    async def load_current_apps(self, index: ConfigIndex) -> Apps:
        """Return the apps of the latest version in `index`."""
        return await self.load_apps(index.versions[-1].digest) if index.versions else {}

    async def load_apps(self, digest: str) -> Apps:
        """Return the apps that were stored under `digest`."""
        if digest != self._cached_apps[0]:
            content = await JsonDocument(self._store, f"config/{digest}", bytes).read()
            if content is None:
                raise StoreUnavailableError(f"The stored config {digest} cannot be read.")
            self._cached_apps = (digest, msgspec.msgpack.decode(content, type=Apps))
        return self._cached_apps[1]

    async def _save_apps(self, apps: Apps) -> str:
        digest = compute_digest(apps)
        # MessagePack, because JSON has no infinity. An existing document has the same apps.
        content = msgspec.msgpack.encode(apps)
        await JsonDocument(self._store, f"config/{digest}", bytes).write(content)
        return digest


def compute_digest(apps: Apps) -> str:
    """Return a hash of `apps` that does not depend on the order of their keys."""
    return hashlib.sha256(msgspec.msgpack.encode(apps, order="deterministic")).hexdigest()[:32]
