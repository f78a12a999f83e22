"""`armful labels`."""

import sys
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from msgspec.structs import asdict
from typer import Argument, Exit, Option

from armful.adapters.cli import state_options as options
from armful.adapters.common.options import name_cli_options
from armful.adapters.common.terminal import escape_control_characters, format_count
from armful.adapters.operations.errors import ForbiddenError
from armful.adapters.traces.labels import LabelBatch, read_label_batches
from armful.engine.protocol.errors import ArmfulError

_BATCH_SIZE = 5000
_MAX_LISTED_REJECTION_COUNT = 20
_STATUS_TEXTS = {
    "accepted": "accepted",
    "pending": "stored until their predictions arrive",
    "duplicate": "already stored",
    "conflict": "in conflict with a stored label",
    "expired": "expired",
    "invalid": "invalid",
}


def import_labels(
    file: Annotated[
        Path, Argument(metavar="FILE", help="CSV, JSON Lines or Parquet; - is standard input.")
    ],
    app: Annotated[
        str | None, Option(metavar="NAME", help="The labels' app, if there are several.")
    ] = None,
    id_column: Annotated[
        str | None, Option(metavar="NAME", help="The column to use as prediction_id.")
    ] = None,
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="The column to use as label.")
    ] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", help="A workbook's sheet.")] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the counts and every rejected row as JSON.")
    ] = False,
    state: options.State = options.DEFAULT_STATE,
    cluster: options.Cluster = None,
    server: options.Server = None,
) -> None:
    """Import labels for recorded predictions. Importing a file again counts nothing twice.
    If rows are rejected, the others still apply, and it exits with 1."""
    counts: Counter[str] = Counter()
    rejections: list[dict[str, Any]] = []

    async def submit_batches(service: options.Service, batches: Iterator[LabelBatch]) -> None:
        name = app or await _get_only_app(service)
        for batch in batches:
            answer = await service.submit_labels(name, batch.items)
            counts.update(answer.counts)
            for row, result in zip(batch.rows, answer.results, strict=True):
                if result.reason and (as_json or len(rejections) < _MAX_LISTED_REJECTION_COUNT):
                    rejections.append({"row": row, **asdict(result)})

    try:
        with name_cli_options():
            batches = read_label_batches(
                file,
                batch_size=_BATCH_SIZE,
                id_column=id_column,
                label_column=label_column,
                sheet=sheet,
            )
            options.call_service(state, cluster, server, partial(submit_batches, batches=batches))
    except ArmfulError as error:
        if not counts:
            raise
        raise ArmfulError(
            f"{error} The first {counts.total():,} labels were processed; it is safe to import "
            "the whole file again."
        ) from None
    if as_json:
        options.print_json({"counts": counts, "rejected": rejections})
    else:
        _print_summary(counts, rejections)
    if rejections:
        raise Exit(1)


async def _get_only_app(service: options.Service) -> str:
    try:
        names = await options.list_hosting_apps(service, None)
    except ForbiddenError:
        raise ArmfulError("A label token cannot list the apps. Name the app with --app.") from None
    if len(names) > 1:
        raise ArmfulError(f"Select an app with --app: {', '.join(names)}.")
    return names[0]


def _print_summary(counts: Counter[str], rejections: list[dict[str, Any]]) -> None:
    for each in rejections:
        line = f"row {each['row']:,}: {each['status']}: {each['reason']}"
        print(escape_control_characters(line), file=sys.stderr)
    if len(rejections) == _MAX_LISTED_REJECTION_COUNT:
        print("Use --json to list every rejected row.", file=sys.stderr)
    parts = [
        f"{counts[status]:,} {text}" for status, text in _STATUS_TEXTS.items() if counts[status]
    ]
    print(f"{format_count(counts.total(), 'label')}: {', '.join(parts) or 'the file is empty'}.")


subcommands = {"import": import_labels}
