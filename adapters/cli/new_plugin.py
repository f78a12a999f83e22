"""`armful new-plugin`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from armful.adapters.checks.scaffold import write_plugin


def command(
    name: Annotated[str, Argument(metavar="NAME", help="The policy's name, such as my-policy.")],
    staged: Annotated[bool, Option("--staged", help="A policy for staged apps.")] = False,
) -> None:
    """It is written to a new directory ./NAME, with a working policy, its entry point and tests."""
    policy_file = write_plugin(name, Path(), staged=staged)
    print(f"Wrote ./{name}. The policy is in {policy_file}. Next:\n")
    print(f"  pip install -e ./{name}\n  armful check {name}")
