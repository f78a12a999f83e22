"""The entry point. A command's module is imported only when that command runs."""

import sys
from importlib import import_module
from types import TracebackType
from typing import Annotated

import typer

from armful.engine.protocol.errors import ArmfulError

# Each is the function `command`, or the dict `subcommands`, in the module of its name. The
# summaries are here so that `armful --help` imports none of those modules.
COMMANDS = {
    "demo": "Run a broker, an engine and a fleet of cameras, and print the savings.",
    "replay": "Run a policy over a trace of losses, and print what it cost.",
    "compare": "Replay several policies and settings side by side.",
    "generate": "Write a synthetic trace.",
    "paper": "Redraw the figures of the Power-of-2-Arms paper.",
    "serve": "Serve devices over MQTT, and operators over HTTP.",
    "status": "Show each device's models, traffic, labels, cost and faults.",
    "savings": "Estimate the cost saved against serving the default arm everywhere.",
    "arms": "Show each arm's rollout state, traffic, and loss against the default arm.",
    "labels": "Import labels from a file.",
    "apply": "Validate and apply the apps' config.",
    "rollback": "Restore an earlier version of the apps' config.",
    "pin": "Make devices host the given arms, whatever their policy decides.",
    "release": "Return pinned devices to their policy.",
    "reset": "Restart devices' learning. Their ledgers are kept.",
    "retire": "Stop serving devices. Their ledgers are kept.",
    "changes": "Show the log of operators' changes.",
    "tokens": "Create, list and revoke API tokens.",
    "export": "Write ledgers or event history.",
    "backup": "Copy the state, whether or not the engine is running.",
    "migrate": "Move one machine's state into a cluster.",
    "policies": "List the installed policies, with their parameters and requirements.",
    "new-plugin": "Write an installable package that holds a new policy.",
    "check": "Test that a policy is fit to deploy.",
}
_POLICY_CALLER_MODULE = "armful.engine.sessions.learner"


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"armful {version('armful')}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print it and exit.")
    ] = False,
) -> None:
    """Armful decides which models an edge device hosts, and when to pay for feedback."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command line `arguments`, by default those of the process."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        _build_cli(arguments[0] if arguments else "")(arguments, prog_name="armful")
    except ArmfulError as error:
        sys.exit(f"armful: {error}")
    except Exception as error:
        if frames := _find_policy_frames(error.__traceback__):
            error = error.with_traceback(frames.tb_next or frames)
            sys.excepthook(type(error), error, error.__traceback__)
            sys.exit("armful: the policy failed. `armful check` finds a small case and a fix.")
        if not isinstance(error, OSError):
            raise
        prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"armful: {prefix}{error.strerror or error}")


def _build_cli(name: str) -> typer.Typer:
    """Return a CLI with the command `name`, or if there is none, with every command's summary."""
    cli = typer.Typer(
        callback=_parse_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    if name not in COMMANDS:
        for each, summary in COMMANDS.items():
            cli.command(each, help=summary, short_help=summary)(_parse_global_options)
        return cli
    module = import_module(f"{__package__}.{name.replace('-', '_')}")
    if hasattr(module, "subcommands"):
        group = typer.Typer(help=COMMANDS[name], no_args_is_help=True)
        for each, command in module.subcommands.items():
            group.command(each)(command)
        cli.add_typer(group, name=name)
    else:
        description = f"{COMMANDS[name]}\n\n{module.command.__doc__ or ''}"
        cli.command(name, help=description)(module.command)
    return cli


def _find_policy_frames(frames: TracebackType | None) -> TracebackType | None:
    """Return the traceback from the call into a policy on, which is all that its author needs."""
    while frames and frames.tb_frame.f_globals.get("__name__") != _POLICY_CALLER_MODULE:
        frames = frames.tb_next
    return frames
