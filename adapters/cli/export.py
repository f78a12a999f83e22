"""`armful export`."""

import io
from datetime import UTC, datetime
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Option

from armful.adapters.cli import state_options as options
from armful.adapters.common.outputs import open_output
from armful.adapters.common.spreadsheet import write_csv
from armful.adapters.operations.device_records import COLUMNS
from armful.adapters.operations.records import DeviceQuery, DeviceRecord
from armful.engine.protocol.errors import ArmfulError

_get_columns = attrgetter(*COLUMNS)
_FAULTS_INDEX, _LAST_SEEN_INDEX = COLUMNS.index("faults"), COLUMNS.index("last_seen")
_LIST_COLUMNS = ("arms", "pinned", "unloadable", "tags", "hosted", "shadow", "faults")
_LIST_INDICES = [COLUMNS.index(name) for name in _LIST_COLUMNS]


def command(
    app: options.AppFilter = None,
    device: options.DeviceFilter = None,
    group: options.GroupFilter = None,
    history: Annotated[
        bool, Option("--history", help="Write every event and decision, for `armful replay`.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Write the ledgers as JSON.")] = False,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write to this file, gzipped if it ends in .gz.")
    ] = None,
    state: options.State = options.DEFAULT_STATE,
    cluster: options.Cluster = None,
    server: options.Server = None,
) -> None:
    """By default it writes the ledgers as CSV, one row per device. History is JSON Lines."""
    if out and out.resolve().parent == state.resolve():
        raise ArmfulError(f"{out} is in the state directory. Write the export somewhere else.")
    query = DeviceQuery(app=app, device=device, group=group)

    async def write_export(service: options.Service) -> None:
        with open_output(out) as file:
            if history:
                async for chunk in service.iter_history(query):
                    file.write(chunk)
                return
            devices = (await service.list_devices(query)).devices
            if as_json or (out and ".json" in out.suffixes):
                file.write(msgspec.json.encode({"devices": devices}) + b"\n")
            else:
                text = io.StringIO(newline="")
                write_csv(text, COLUMNS, map(_build_row, devices))
                file.write(text.getvalue().encode())

    options.call_service(state, cluster, server, write_export)


def _build_row(device: DeviceRecord) -> list[Any]:
    row = list(_get_columns(device))
    row[_FAULTS_INDEX] = [fault.code for fault in device.faults]
    for index in _LIST_INDICES:
        row[index] = ", ".join(row[index] or ())
    last_seen = datetime.fromtimestamp(device.last_seen, UTC).isoformat(timespec="seconds")
    row[_LAST_SEEN_INDEX] = last_seen if device.last_seen else None
    return row
