"""The overview's list of what needs an operator's attention, most severe first."""

import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from armful.adapters.dashboard.formatting import format_count
from armful.adapters.dashboard.routing import Page
from armful.adapters.operations.records import AppRecord, DeviceRecord, SavingsReport

SILENCE_SECONDS = 3600

_FAULT_DESCRIPTIONS = {
    "policy_fault": "The policy failed on {}",
    "no_feasible_arm": "No model fits {}",
    "load_failed": "A model failed to load on {}",
    "pin_not_met": "A pin cannot be met on {}",
    "no_model": "No model is loaded on {}",
    "device_fault": "The client reports a fault on {}",
    "duplicate_id": "Two processes share the id of {}",
    "label_error": "Labels or predictions are unusable for {}",
    "events_dropped": "A full spool dropped events on {}",
}


class Problem(NamedTuple):
    """`url` is the page with the details, if there is one."""

    severity: Literal["error", "warning"]
    description: str
    url: str = ""


def find_problems(
    page: Page, report: SavingsReport, devices: Sequence[DeviceRecord]
) -> Iterator[Problem]:
    """Yield the problems of the page's app, whose `devices` these are, and of the other apps."""
    app, savings = page.require_app(), report.savings
    if savings.estimate is not None and savings.estimate + (savings.ci95 or 0) < 0:
        description = "The fleet cost more than the default arm would have in this period"
        yield Problem("error", description, page.build_link("models"))
    for code, count in sorted(app.fault_counts.items(), key=lambda item: -item[1]):
        description = _FAULT_DESCRIPTIONS.get(code, code + " on {}")
        url = page.build_link("devices", state="trouble", search=code)
        yield Problem("error", description.format(format_count(count, "device")), url)
    if refusal := page.status.engine.refused_config:
        yield Problem("warning", f"The last config reload was refused: {refusal}")
    if not app.configured:
        description = "This app has left the config, so its devices get no decisions"
        yield Problem("warning", description, page.build_link("changes"))
    if report.totals.pick_count and not report.totals.label_count:
        yield Problem("warning", "No label arrived in this period, so nothing was learned")
    cutoff = time.time() - SILENCE_SECONDS
    if count := sum(0 < each.last_seen < cutoff and not each.retired for each in devices):
        description = f"{format_count(count, 'device')} sent nothing in the last hour"
        yield Problem("warning", description, page.build_link("devices", sort="last_seen"))
    yield from _find_problems_of_other_apps(page, app)


def _find_problems_of_other_apps(page: Page, app: AppRecord) -> Iterator[Problem]:
    for other in page.status.apps:
        if other.app != app.app and other.trouble_count:
            devices = format_count(other.trouble_count, "device")
            url = page.build_link("devices", app=other.app, state="trouble")
            yield Problem("warning", f"The app {other.app} has faults on {devices}", url)
