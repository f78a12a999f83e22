"""The options that `replay` and `compare` share."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from armful.adapters.common.terminal import escape_control_characters
from armful.adapters.experiments.results import Results
from armful.engine.protocol.errors import ArmfulError


def _build_column_option(description: str) -> Any:
    return Option(metavar="NAME", help=f"The column of {description}.")


Trace = Annotated[
    Path,
    Argument(metavar="TRACE", help="CSV, TSV, JSON Lines, Parquet, .xlsx or .npy; - reads stdin."),
]
ArmSwitchCost = Annotated[
    list[str] | None, Option(metavar="NAME=X", help="One arm's own switch cost. Repeatable.")
]
ArmSize = Annotated[
    list[str] | None, Option(metavar="NAME=MB", help="One arm's size in memory. Repeatable.")
]
DefaultArm = Annotated[
    str | None, Option(metavar="NAME", help="The model in production: the baseline for savings.")
]
FleetLearning = Annotated[
    bool | None,
    Option(
        "--fleet-learning/--no-fleet-learning",
        help="Share evidence between devices.  [default: on]",
    ),
]
LabelDelay = Annotated[
    int | None, Option(metavar="N", help="Reveal each loss N steps late.  [default: 0]")
]
LabelRate = Annotated[
    float | None, Option(metavar="P", help="Label each step with probability P.  [default: 1]")
]
Observe = Annotated[
    str | None,
    Option(metavar="hosted|served", help="Whose losses a label reveals.  [default: hosted]"),
]
Config = Annotated[Path | None, Option(metavar="FILE", help="Take the settings from an app.")]
App = Annotated[str | None, Option(metavar="NAME", help="Which app, if the config has several.")]
Seed = Annotated[int | None, Option(metavar="S", help="The first seed.  [default: 0]")]
Seeds = Annotated[int, Option(metavar="N", help="Run seeds S to S+N-1, and give the means.")]
Device = Annotated[
    str | None,
    Option(metavar="ID", help="The id that seeds the learner; selects that device from a fleet."),
]
Horizon = Annotated[
    str | None,
    Option(metavar="H", help="Steps to tune for, or 'doubling'.  [default: the trace's length]"),
]
LossRange = Annotated[
    tuple[float, float] | None,
    Option(metavar="LOW HIGH", help="The range of the trace's values.  [default: 0 1]"),
]
Rewards = Annotated[
    bool | None,
    Option("--rewards/--no-rewards", help="Whether higher values are better, as accuracies are."),
]
Arm = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Use only these arms, in order. Repeatable.")
]
Ignore = Annotated[list[str] | None, Option(metavar="GLOB", help="Leave columns out. Repeatable.")]
Loss = Annotated[
    str | None,
    Option(
        metavar="NAME", help="Score predictions: zero_one, absolute, squared, brier or a plugin's."
    ),
]
LabelColumn = Annotated[str | None, _build_column_option("labels; the arms then hold predictions")]
DeviceColumn = Annotated[str | None, _build_column_option("device ids")]
ContextColumn = Annotated[str | None, _build_column_option("contexts")]
GroupColumn = Annotated[str | None, _build_column_option("device groups")]
StepColumn = Annotated[str | None, _build_column_option("steps or times")]
ArmColumn = Annotated[str | None, _build_column_option("arm names, in a long table")]
LossColumn = Annotated[str | None, _build_column_option("losses, in a long table")]
PredictionColumn = Annotated[str | None, _build_column_option("predictions, in a long table")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")]
Report = Annotated[Path | None, Option(metavar="FILE", help="Write an HTML report.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def build_api_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the Python API's arguments for a command's `options` that were given."""
    arguments = dict(options)
    arguments.update(
        arms=arguments.pop("arm"),
        arm_switch_costs=dict(parse_pairs(arguments.pop("arm_switch_cost"), "--arm-switch-cost"))
        or None,
        arm_sizes_mb=dict(parse_pairs(arguments.pop("arm_size_mb"), "--arm-size-mb")) or None,
        horizon=_parse_horizon(arguments["horizon"]),
    )
    if arguments["observe"] not in (None, "hosted", "served"):
        raise ArmfulError(f"--observe takes 'hosted' or 'served', not {arguments['observe']!r}.")
    excluded = ("trace", "param", "as_json", "csv")
    return {k: value for k, value in arguments.items() if value is not None and k not in excluded}


def parse_pairs(texts: list[str] | None, option: str) -> list[tuple[str, Any]]:
    """Parse the KEY=VALUE `texts` of `option`. Lists and tables are JSON; the rest stays text."""
    pairs = []
    for text in texts or []:
        # An arm's name may contain "=" and its cost cannot; with a parameter it is the reverse.
        key, equals, value = text.partition("=") if option == "--param" else text.rpartition("=")
        if not (key and equals and value):
            raise ArmfulError(f"{option} takes NAME=VALUE, not {text!r}.")
        parsed: Any = value.strip()
        if parsed.startswith(("[", "{", '"')):
            with suppress(ValueError, RecursionError):
                parsed = msgspec.json.decode(parsed)
        pairs.append((key.strip(), parsed))
    return pairs


def _parse_horizon(text: str | None) -> Any:
    if text is None or text == "doubling":
        return text
    try:
        return int(text)
    except ValueError:
        raise ArmfulError(f"--horizon takes a whole number or 'doubling', not {text!r}.") from None


def print_results(results: Results, as_json: bool) -> None:
    """Print the notes of `results` on standard error, and the results on standard output."""
    for note in results.notes:
        print(f"armful: {escape_control_characters(note)}", file=sys.stderr)
    text = json.dumps(results.to_dict()) if as_json else str(results)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
