"""What `savings` and `arms` share: one report for each hosting app, over a period."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from armful.adapters.cli import state_options as options
from armful.adapters.cli.formatting import print_lines
from armful.adapters.operations.periods import Period, parse_period

ReportT = TypeVar("ReportT")


def create_report_command(
    get_report: Callable[[options.Service, str, Period], Awaitable[ReportT]],
    format_report: Callable[[ReportT], list[str]],
    description: str,
) -> Callable[..., None]:
    """Return a CLI function that prints `get_report(service, app, period)` for each app."""

    def command(
        app: options.AppFilter = None,
        since: options.Since = None,
        until: options.Until = None,
        as_json: options.AsJson = False,
        state: options.State = options.DEFAULT_STATE,
        cluster: options.Cluster = None,
        server: options.Server = None,
    ) -> None:
        period = parse_period(since, until)

        async def get_reports(service: options.Service) -> list[ReportT]:
            names = await options.list_hosting_apps(service, app)
            return [await get_report(service, name, period) for name in names]

        reports = options.call_service(state, cluster, server, get_reports)
        if as_json:
            options.print_json({"apps": reports})
        else:
            print_lines([line for report in reports for line in ("", *format_report(report))][1:])

    command.__doc__ = description
    return command
