"""`armful policies`."""

import sys
from typing import Annotated

import msgspec
from typer import Argument, Option

from armful.adapters.checks.catalog import ParameterDescription, PolicyDescription, build_catalog


def command(
    policy: Annotated[
        str | None, Argument(metavar="[POLICY]", help="Only this name, or FILE.py:Class.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Plugins that failed to load are named on standard error, with the reason."""
    catalog = build_catalog(policy)
    if as_json:
        print(msgspec.json.encode(catalog).decode())
    else:
        print("\n\n".join(map(_format_policy, catalog.policies)), flush=True)
        if catalog.losses:
            print(f"\nLosses from plugins: {', '.join(catalog.losses)}", flush=True)
    for fault in catalog.faults:
        print(f"armful: the plugin {fault.package} failed: {fault.reason}", file=sys.stderr)


def _format_policy(entry: PolicyDescription) -> str:
    needs = {
        f"a capacity of {entry.needs.capacity} or more": entry.needs.capacity > 1,
        "full feedback": entry.needs.full_feedback,
    }
    requirements = " and ".join(text for text, applies in needs.items() if applies)
    lines = [
        entry.summary,
        f"Needs {requirements}." if requirements else "",
        "" if entry.learns else "It does not learn, by design.",
        *map(_format_parameter, entry.parameters),
    ]
    heading = f"{entry.name} ({entry.kind}, from {entry.source})"
    return "\n  ".join([heading, *filter(None, lines)])


def _format_parameter(parameter: ParameterDescription) -> str:
    default = "required" if parameter.required else "optional"
    if parameter.default not in (None, ""):
        default = f"default {msgspec.json.encode(parameter.default).decode()}"
    return f"  {parameter.name} ({parameter.takes}; {default})  {parameter.description}".rstrip()
