"""`armful status`."""

import asyncio
import shutil
import sys
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

from armful.adapters.cli import state_options as options
from armful.adapters.cli.status_text import format_device, format_engine, format_fleet
from armful.adapters.operations.device_queries import summarize_devices
from armful.adapters.operations.records import DeviceQuery, DeviceRecord, EngineStatus

_CLEAR_SCREEN = "\x1b[H\x1b[J"
_REFRESH_SECONDS = 1.0
_NO_DEVICE = "No device has connected yet."


def command(
    app: options.AppFilter = None,
    device: options.DeviceFilter = None,
    group: options.GroupFilter = None,
    trouble: Annotated[bool, Option("--trouble", help="Only the devices with a fault.")] = False,
    watch: Annotated[bool, Option("--watch", help="Redraw every second, until Ctrl-C.")] = False,
    as_json: options.AsJson = False,
    state: options.State = options.DEFAULT_STATE,
    cluster: options.Cluster = None,
    server: options.Server = None,
) -> None:
    """With --state or --cluster it works whether or not the engine is running. With the id of
    one device, it shows that device in detail."""
    query = DeviceQuery(app=app, device=device, group=group, state="trouble" if trouble else None)
    redraw = watch and sys.stdout.isatty()

    async def print_status(service: options.Service) -> None:
        while True:
            devices = (await service.list_devices(query)).devices
            engine = await service.get_engine_status()
            if as_json:
                options.print_json(_build_json(engine, devices))
            else:
                lines = format_engine(engine)
                if device and devices and devices[0].device == device:
                    for each in devices:
                        lines += ["", *format_device(await service.get_device(each.app, device))]
                elif devices:
                    free_lines = shutil.get_terminal_size().lines - len(lines) - 2
                    apps = summarize_devices({}, devices)
                    lines += ["", *format_fleet(apps, devices, free_lines if redraw else None)]
                else:
                    is_filtered = device or group or trouble
                    lines += ["", "No device matches." if is_filtered else _NO_DEVICE]
                print(_CLEAR_SCREEN * redraw + "\n".join(lines), flush=True)
            if not watch:
                return
            await asyncio.sleep(_REFRESH_SECONDS)

    with suppress(KeyboardInterrupt):
        options.call_service(state, cluster, server, print_status)


def _build_json(engine: EngineStatus, devices: list[DeviceRecord]) -> dict[str, Any]:
    problems = list(filter(None, [*engine.problems, engine.refused_config]))
    fields = {"devices": devices, "problems": problems, "engine": engine}
    return fields if engine.workers is None else fields | {"workers": engine.workers}
