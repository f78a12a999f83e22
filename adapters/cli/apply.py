"""`armful apply`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from armful.adapters.cli import state_options as options
from armful.adapters.cli.formatting import print_lines
from armful.adapters.config.file import parse_config, read_config_content
from armful.adapters.operations.config_diff import format_difference
from armful.adapters.operations.records import ConfigChange
from armful.engine.protocol.errors import ArmfulError


def command(
    file: Annotated[Path, Argument(metavar="FILE", help="A config with every app, in TOML.")],
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
    state: options.State = options.DEFAULT_STATE,
    cluster: options.Cluster = None,
    server: options.Server = None,
) -> None:
    """The file's apps replace all of the engine's, and stay in effect across restarts until the
    apps in the engine's own config file are edited. [broker] and [service] are not applied."""
    content = read_config_content(file)
    try:
        parse_config(content)  # so that a wrong file is named, and never sent
    except ArmfulError as error:
        raise ArmfulError(f"{file}: {error}") from None
    change = options.call_service(
        state, cluster, server, lambda service: service.apply_config(content, dry_run=dry_run)
    )
    print_config_change(change, as_json)


def print_config_change(change: ConfigChange, as_json: bool) -> None:
    """Print the differences of `change`, and whether it was applied."""
    if as_json:
        options.print_json(change)
        return
    outcome = f"No difference from version {change.version}, which stays in effect."
    if change.applied:
        outcome = f"Applied as version {change.version}. `armful rollback` undoes it."
    elif change.differences:
        outcome = f"Dry run: the config is valid, and version {change.version} stays in effect."
    print_lines([*map(format_difference, change.differences), outcome])
