"""`armful arms`."""

from armful.adapters.cli.formatting import format_period, format_share
from armful.adapters.cli.reports import create_report_command
from armful.adapters.common.terminal import format_count, format_table
from armful.adapters.operations.records import ArmRecord, ArmsReport
from armful.engine.metrics import LossComparison


def format_arms(report: ArmsReport) -> list[str]:
    """Return the lines of one app's report."""
    period, default_arm = format_period(report.since, report.until), report.default_arm
    header = ["arm", "state", "devices", "traffic", "loss vs default", "labels", "retire"]
    has_traffic = any(arm.served_count for arm in report.arms)
    rows = [
        [
            arm.name,
            arm.state,
            f"{arm.device_count:,}",
            format_share(arm.traffic_share if has_traffic else None),
            "baseline" if arm.name == default_arm else _format_comparison(arm.comparison),
            "-" if arm.name == default_arm else f"{arm.comparison.label_count:,}",
            "yes" if arm.can_retire else "no",
        ]
        for arm in report.arms
    ]
    lines = [f"{report.app}: {format_count(report.device_count, 'device')}, {period}", ""]
    lines += format_table([header, *rows], 2)
    if default_arm is None:
        lines.append("Set default_arm in the app's config to compare the arms' losses.")
    else:
        lines.append(
            f"Loss per pick less that of {default_arm} on the same picks, ± its 95% interval. "
            "Negative is better; - is too few labels."
        )
    lines += _format_segments("context", report.arms) + _format_segments("group", report.arms)
    notes = [
        f"{arm.name} can be retired: {arm.retirement_reason}."
        for arm in report.arms
        if arm.can_retire
    ] + [
        f"{arm.name} failed to load on {format_count(arm.failed_device_count, 'device')}."
        for arm in report.arms
        if arm.failed_device_count
    ]
    return [*lines, "", *notes] if notes else lines


def _format_segments(dimension: str, arms: list[ArmRecord]) -> list[str]:
    rows = [
        [segment, arm.name, _format_comparison(comparison), f"{comparison.label_count:,}"]
        for segment, _, arm, comparison in sorted(
            (
                (segment, comparison.difference, arm, comparison)
                for arm in arms
                for segment, comparison in getattr(arm, f"by_{dimension}").items()
                if comparison.difference is not None
            ),
            key=lambda item: item[:2],
        )
    ]
    header = [dimension, "arm", "loss vs default", "labels"]
    return ["", *format_table([header, *rows], 2)] if rows else []


def _format_comparison(comparison: LossComparison) -> str:
    if comparison.difference is None:
        return "-"
    return f"{comparison.difference:+.3f} ± {comparison.ci95:.3f}"


command = create_report_command(
    lambda service, app, period: service.get_arms(app, period),
    format_arms,
    "States and device counts are current. Traffic and losses are those of the period.",
)
