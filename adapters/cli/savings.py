"""`armful savings`."""

from armful.adapters.cli.formatting import format_duration, format_labels, format_period
from armful.adapters.cli.reports import create_report_command
from armful.adapters.operations.records import SavingsReport


def format_savings(report: SavingsReport) -> list[str]:
    """Return the lines of one app's report."""
    savings, totals = report.savings, report.totals
    facts = [("savings", f"no estimate. {savings.reason}")]
    if savings.estimate is not None and savings.ci95 is not None:
        low, high = savings.estimate - savings.ci95, savings.estimate + savings.ci95
        conclusion = "the interval includes zero, so neither a saving nor a loss is shown"
        if low > 0 or high < 0:
            conclusion = f"the fleet cost {'less' if low > 0 else 'more'} than the default arm"
        per_pick = f"{savings.estimate / savings.pick_count:.4f}"
        if savings.default_cost:
            per_pick += f", or {savings.estimate / savings.default_cost:.1%} of the default's cost"
        facts = [
            ("savings", f"{savings.estimate:,.1f} (95% interval {low:,.1f} to {high:,.1f})"),
            ("per pick", per_pick),
            ("result", conclusion),
            ("overhead", f"{savings.overhead_cost:,.1f} for loads and feedback, already deducted"),
        ]
    labels = format_labels(totals.label_count, totals.label_coverage)
    if (delay := totals.mean_label_delay_seconds) is not None:
        labels += f", mean delay {format_duration(delay)}"
    facts += [("picks", f"{totals.pick_count:,}"), ("labels", labels)]
    baseline = f" against serving {report.default_arm} everywhere" if report.default_arm else ""
    return [
        f"{report.app}: savings{baseline}, {format_period(report.since, report.until)}",
        *(f"  {name:<10}{value}" for name, value in facts),
    ]


command = create_report_command(
    lambda service, app, period: service.get_savings(app, period),
    format_savings,
    "The estimate covers all picks, labelled or not, and is net of model loads and feedback. Its "
    "unit is loss on a scale of 0 to 1: with zero_one loss, one avoided error.",
)
