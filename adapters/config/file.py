"""Reading the config file."""

import tomllib
from collections.abc import Mapping
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, structs

from armful.adapters.common.broker import Broker
from armful.adapters.policies.lookup import resolve_policy_path
from armful.adapters.policies.worker_process import DEFAULT_LIMITS, WorkerLimits
from armful.engine.core.validation import convert_to_struct
from armful.engine.hosting.app import Arm
from armful.engine.protocol.errors import ArmfulError, format_suggestion
from armful.engine.protocol.topics import validate_topic_level
from armful.engine.runtime.kinds import APP_KINDS, AnyApp
from armful.engine.runtime.limits import Limits

MAX_CONFIG_BYTES = 16 << 20

_TOML_ADVICE = (
    "Write key = value, with text in straight quotes, a point in decimals, and true or false in "
    "lower case."
)

_SettingsT = TypeVar("_SettingsT", bound=Struct)


class Service(Limits, frozen=True):
    """The `[service]` table. An address is a port on loopback, or "HOST:PORT"."""

    metrics: int | str | None = None
    """The address of /metrics and /health alone."""
    http: int | str | None = None
    """The address of the API, the dashboard, /metrics and /health."""
    tls_cert_file: str | None = None
    tls_key_file: str | None = None
    policy_timeout: Annotated[float, Meta(gt=0, le=86400)] = DEFAULT_LIMITS.timeout
    """Seconds for one call of a third-party policy or loss."""
    policy_memory_mb: Annotated[int, Meta(ge=256, le=2**30)] = DEFAULT_LIMITS.memory_mb

    @property
    def worker_limits(self) -> WorkerLimits:
        """The limits on third-party code."""
        return WorkerLimits(self.policy_timeout, self.policy_memory_mb)


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    apps: dict[str, Any]
    broker: Broker = Broker()
    service: Service = Service()

    def app(self, name: str | None) -> AnyApp:
        """Return the app called `name`, or the only app if `name` is None."""
        if name is None and len(self.apps) == 1:
            name = next(iter(self.apps))
        if name is None:
            raise ArmfulError(f"Select an app with --app: {', '.join(self.apps)}.")
        if name not in self.apps:
            raise ArmfulError(
                f"The config has no app {name!r}. {format_suggestion(name, self.apps)}"
            )
        app: AnyApp = self.apps[name]
        return app


def read_config(path: Path) -> Config:
    """Read and validate the config file. Relative paths resolve against its directory."""
    try:
        config = parse_config(read_config_content(path))
    except ArmfulError as error:
        raise ArmfulError(f"{path}: {error}") from None
    return Config(
        resolve_policy_paths(config.apps, path.parent),
        _resolve_file_paths(config.broker, path.parent),
        _resolve_file_paths(config.service, path.parent),
    )


def read_config_content(path: Path) -> bytes:
    """Read the file `path`, but no more than `parse_config` needs to reject it as too large."""
    with path.open("rb") as file:
        return file.read(MAX_CONFIG_BYTES + 1)


def parse_config(content: bytes) -> Config:
    """Parse and validate a config file's `content`. It resolves no path and loads no code."""
    if len(content) > MAX_CONFIG_BYTES:
        raise ArmfulError(f"a config may hold at most {MAX_CONFIG_BYTES >> 20} MiB.")
    try:
        table = tomllib.loads(TextIOWrapper(BytesIO(content), "utf-8-sig").read())
    except UnicodeDecodeError:
        raise ArmfulError("this is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        advice = _TOML_ADVICE
        if "\N{NO-BREAK SPACE}".encode() in content:
            advice += " The file contains a no-break space; replace it with a plain one."
        raise ArmfulError(f"not valid TOML: {error}. {advice}") from None
    if not table.get("apps"):
        raise ArmfulError('there is no app. Add [apps.NAME] with arms = ["a", "b"].')
    if isinstance(table.get("broker"), str):
        raise ArmfulError('broker is a table. Write [broker], and below it url = "mqtt://HOST".')
    for name, table_type in (("broker", Broker), ("service", Service)):
        _validate_table(table.get(name), table_type, f"[{name}]")
    config = convert_to_struct(table, Config, "key")
    apps = {}
    for name, app_table in config.apps.items():
        try:
            apps[name] = _parse_app(name, app_table)
        except ArmfulError as error:
            raise ArmfulError(f"[apps.{name}] {error}") from None
    return structs.replace(config, apps=apps)


def resolve_policy_paths(apps: Mapping[str, AnyApp], directory: Path) -> dict[str, AnyApp]:
    """Return `apps` with each relative policy file resolved against `directory`."""
    return {
        name: structs.replace(app, policy=resolve_policy_path(app.policy, directory))
        for name, app in apps.items()
    }


def _parse_app(name: str, table: Any) -> AnyApp:
    validate_topic_level(name, "an app's name")
    if not isinstance(table, dict):
        raise ArmfulError("must be a table. Put its keys under an [apps.NAME] heading.")
    kind = str(table.get("kind", "hosting"))
    if kind not in APP_KINDS:
        raise ArmfulError(f"unknown kind {kind!r}. {format_suggestion(kind, APP_KINDS)}")
    if isinstance(arms := table.get("arms"), list):
        for arm in arms:
            if isinstance(arm, dict) and "name" in arm:
                _validate_table(arm, Arm, f"arm {arm['name']!r}:")
    return convert_to_struct(table, APP_KINDS[kind], "key")


def _validate_table(table: Any, table_type: type[Struct], location: str) -> None:
    """Convert a nested table by itself, so that an error names it and suggests its keys."""
    if isinstance(table, dict):
        try:
            convert_to_struct(table, table_type, "key")
        except ArmfulError as error:
            raise ArmfulError(f"{location} {error}") from None


def _resolve_file_paths(settings: _SettingsT, directory: Path) -> _SettingsT:
    paths = {
        key: str(directory / value)
        for key, value in structs.asdict(settings).items()
        if key.endswith("_file") and value
    }
    return structs.replace(settings, **paths)
