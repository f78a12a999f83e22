"""The config in effect: from the file at start and on reload, and from applied versions."""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path

import structlog
from msgspec.structs import replace

from armful.adapters.config.file import Config, read_config
from armful.adapters.config.validation import StoredApps, validate_apps
from armful.adapters.operations.config_versions import ConfigTracker
from armful.adapters.policies.validation import ValidatedPolicy
from armful.engine.ports import Store
from armful.engine.protocol.errors import ArmfulError

log = structlog.get_logger()

_POLL_SECONDS = 0.5
_RESTART_KEYS = ("metrics", "http", "tls_cert_file", "tls_key_file")

ValidatedPolicies = Mapping[str, ValidatedPolicy]


class ConfigReloader:
    """Validates each new config, then passes it to `on_change`, or its error to `on_result`.

    Args:
        path: The config file. An invalid file raises ArmfulError here.
        get_name_error: Returns why the broker cannot carry an app's name, or "".
        on_change: Receives a config that takes effect, and its apps' validated plugin code.
        on_result: Receives the reason for each refusal, and "" for each accepted reload.
    """

    def __init__(
        self,
        path: Path,
        get_name_error: Callable[[str], str],
        on_change: Callable[[Config, ValidatedPolicies], None],
        on_result: Callable[[str], None],
    ) -> None:
        self._path, self._get_name_error = path, get_name_error
        self._on_change, self._on_result = on_change, on_result
        self._config = read_config(path)
        self._policies: ValidatedPolicies = {}
        self._reload_requested = asyncio.Event()

    @property
    def config(self) -> Config:
        """The config in effect."""
        return self._config

    def request_reload(self) -> None:
        """Make `run` read the file again."""
        self._reload_requested.set()

    async def start(self, store: Store, stored_apps: StoredApps) -> None:
        """Validate and activate the initial config. Raise ArmfulError if it cannot run."""
        self._tracker, self._stored_apps = ConfigTracker(store), stored_apps
        await self._activate_file(self._config)

    async def run(self) -> None:
        """Apply reload requests and applied versions until cancelled. Call `start` first."""
        while True:
            try:
                await self._apply_next_change()
            except (ArmfulError, OSError) as error:
                self._report_refusal(error)

    async def _apply_next_change(self) -> None:
        try:
            async with asyncio.timeout(_POLL_SECONDS):
                await self._reload_requested.wait()
        except TimeoutError:
            apps = await self._tracker.poll()
            if apps is not None and apps != self._config.apps:
                await self._activate_applied(replace(self._config, apps=apps))
                self._on_result("")
                log.info("config applied")
            return
        self._reload_requested.clear()
        previous = self._config
        await self._activate_file(read_config(self._path))
        if _get_restart_settings(previous) != _get_restart_settings(self._config):
            log.warning("changes to [broker] and to HTTP settings take effect after a restart")
        log.info("config reloaded")

    async def _activate_file(self, config: Config) -> None:
        policies = await self._validate(config, str(self._path))
        self._reject_broken_code(policies)
        apps = await self._tracker.register_file(config.apps, self._path.parent)
        self._on_result("")
        if apps != config.apps:
            applied = replace(config, apps=apps)
            try:
                config, policies = applied, await self._validate(applied, "the applied config")
            except ArmfulError as error:
                if self._policies:
                    raise
                self._report_refusal(error)  # at start, the file's apps are the only alternative
            self._reject_broken_code(policies)
        self._activate(config, policies)

    async def _activate_applied(self, config: Config) -> None:
        policies = dict(await self._validate(config, "the applied config"))
        # Edits of a policy file take effect only at a reload, so keep the code that is running.
        running = {(each.policy, each.plugin_loss): each for each in self._policies.values()}
        for name, policy in policies.items():
            policies[name] = running.get((policy.policy, policy.plugin_loss), policy)
        self._activate(config, policies)

    async def _validate(self, config: Config, source: str) -> ValidatedPolicies:
        limits = config.service.worker_limits
        try:
            return await validate_apps(config.apps, self._stored_apps, self._get_name_error, limits)
        except ArmfulError as error:
            raise ArmfulError(f"{source}: {error}") from None

    def _reject_broken_code(self, policies: ValidatedPolicies) -> None:
        """A policy that cannot load is tolerated at start, but must not replace running code."""
        for name, policy in policies.items():
            running = self._policies.get(name)
            if policy.load_error and running and not running.load_error:
                raise ArmfulError(f"{self._path}: [apps.{name}] {policy.load_error}")

    def _activate(self, config: Config, policies: ValidatedPolicies) -> None:
        self._config, self._policies = config, policies
        self._on_change(config, policies)

    def _report_refusal(self, error: Exception) -> None:
        self._on_result(str(error))
        log.error("config refused; the previous one stays in effect", reason=str(error))


def _get_restart_settings(config: Config) -> list[object]:
    return [config.broker, *(getattr(config.service, key) for key in _RESTART_KEYS)]
