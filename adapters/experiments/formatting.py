"""Results as text and table cells, shared by the terminal, the notebook and the report."""

from collections.abc import Sequence
from dataclasses import dataclass

from armful.adapters.common.terminal import format_count, format_table
from armful.adapters.experiments.study import Baseline, Outcome, Study


@dataclass(frozen=True)
class TextTable:
    """A table whose first column is text and whose others are numbers."""

    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        return "\n".join(format_table(row for row in (self.header, *self.rows) if any(row)))


@dataclass(frozen=True)
class Section:
    heading: str
    table: TextTable
    advice: Sequence[str] = ()


def format_amount(value: float, margin: float | None = None) -> str:
    text = f"{value:z,.1f}" if abs(value) >= 10 or not value else f"{value:z.2f}"
    return text if margin is None else f"{text} ± {format_amount(margin)}"


def describe_study(study: Study) -> str:
    recording, options = study.recording, study.options
    parts = [format_count(recording.steps, "step"), format_count(len(recording.arms), "arm")]
    if len(recording.traces) > 1:
        parts.append(format_count(len(recording.traces), "device"))
    if options.label_rate < 1:
        parts.append(f"{options.label_rate * 100:g}% of steps labelled")
    if options.label_delay:
        parts.append(f"labels {format_count(options.label_delay, 'step')} late")
    if options.observe == "served":
        parts.append("only the served arm's loss observed")
    if options.seeds > 1:
        parts.append(f"means of {options.seeds} seeds ± 95% interval")
    return f"{recording.name}: {', '.join(parts)}"


def describe_costs(costs: tuple[float, float | None]) -> str:
    switch_cost, feedback_cost = costs
    feedback = "no full feedback" if feedback_cost is None else f"feedback cost {feedback_cost:g}"
    return f"switch cost {switch_cost:g}, {feedback}"


def describe_setting(outcome: Outcome) -> str:
    return f"{describe_size(outcome)}, {describe_costs(outcome.case.costs)}"


def describe_size(outcome: Outcome) -> str:
    memory = "" if outcome.case.memory_mb is None else f", {outcome.case.memory_mb:g} MB"
    return f"capacity {outcome.case.app.capacity}{memory}"


def describe_best_arm(outcome: Outcome) -> str:
    if len(outcome.best_by_device) > 1:
        return "each device's best fixed arm"
    return f"best fixed arm ({outcome.best_arm})"


def build_replay_table(outcome: Outcome) -> TextTable:
    switches = format_count(outcome.get_mean("switches"), "switch", "switches")
    requests = format_count(outcome.get_mean("feedback_requests"), "request")
    lines: list[tuple[str, float | None, float | None]] = [
        ("loss", outcome.get_mean("loss"), None),
        (f"switching ({switches})", outcome.get_mean("switching_cost"), None),
        (f"feedback ({requests})", outcome.get_mean("requesting_cost"), None),
        ("cost", outcome.cost, outcome.margin),
    ]
    if outcome.default:
        estimate, margin = outcome.estimated_savings or (None, None)
        lines += [
            (f"default arm ({outcome.default.arm})", outcome.default.cost, None),
            ("savings", outcome.default.cost - outcome.cost, outcome.margin),
            ("savings estimated from labels", estimate, margin),
        ]
    lines.append((f"best single model ({outcome.best_single.arm})", outcome.best_single.cost, None))
    if list(outcome.best_by_device) != [outcome.best_single]:
        lines += [
            ("excess cost", outcome.cost - outcome.best_single.cost, outcome.margin),
            (describe_best_arm(outcome), outcome.best_cost, None),
        ]
    lines.append(("regret", outcome.regret, outcome.margin))
    rows = [
        [
            name,
            "too little evidence" if value is None else format_amount(value),
            "" if margin is None else f"± {format_amount(margin)}",
            "" if value is None else f"{value / outcome.steps:z.4f}",
        ]
        for name, value, margin in lines
    ]
    return TextTable(["", "total", "", "per step"], rows)


def build_sweep_table(outcomes: Sequence[Outcome]) -> TextTable:
    """Return `outcomes`, which share their costs, sorted by size and cost, then the baselines."""
    first = outcomes[0]

    def format_totals(cost: float, margin: float | None, memory_mb: float | None) -> dict[str, str]:
        return {
            "memory MB": "" if memory_mb is None else f"{memory_mb:g}",
            "cost": format_amount(cost),
            "regret": format_amount(cost - first.best_cost, margin),
            "savings": format_amount(first.default.cost - cost, margin) if first.default else "",
        }

    def format_baseline(kind: str, baseline: Baseline, memory_mb: float | None) -> dict[str, str]:
        return {
            "policy": f"{kind} ({baseline.arm})",
            **format_totals(baseline.cost, None, memory_mb),
        }

    ordered = sorted(outcomes, key=lambda o: (o.case.memory_mb or 0, o.case.app.capacity, o.cost))
    rows = [
        {
            "policy": outcome.case.label,
            "capacity": str(outcome.case.app.capacity),
            "loss": format_amount(outcome.get_mean("loss")),
            "switching": format_amount(outcome.get_mean("switching_cost")),
            "feedback": format_amount(outcome.get_mean("requesting_cost")),
            **format_totals(outcome.cost, outcome.margin, outcome.case.memory_mb),
        }
        for outcome in ordered
    ]
    best_by_memory = {outcome.case.memory_mb: outcome.best_single for outcome in ordered}
    rows += [format_baseline("best single model", best, mb) for mb, best in best_by_memory.items()]
    if first.default:
        rows.append(format_baseline("default arm", first.default, None))
    names = [
        "policy",
        "memory MB",
        "capacity",
        "loss",
        "switching",
        "feedback",
        "cost",
        "regret",
        "savings",
    ]
    header = [name for name in names if any(row.get(name) for row in rows)]
    return TextTable(header, [[row.get(name, "") for name in header] for row in rows])
