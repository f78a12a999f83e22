"""What `replay` and `compare` return. Matplotlib and pandas are imported on first use."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from armful.adapters.common.outputs import check_outputs, open_text_output
from armful.adapters.common.terminal import escape_control_characters
from armful.adapters.experiments import formatting
from armful.adapters.experiments.advice import build_advice
from armful.adapters.experiments.formatting import Section
from armful.adapters.experiments.job import FIGURES
from armful.adapters.experiments.study import Outcome, Study
from armful.engine.protocol.errors import ArmfulError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from armful.adapters.experiments.report import Report


class Results:
    """Outcomes on one trace, to read, tabulate or draw."""

    def __init__(
        self, study: Study, outcomes: Sequence[Outcome], notes: Sequence[str], source: Path | None
    ) -> None:
        self.study, self.outcomes = study, outcomes
        self.notes = [*study.recording.notes, *notes]
        self._input_path = source and source.absolute()

    def build_sections(self) -> list[Section]:
        raise NotImplementedError

    def rows(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def to_frame(self) -> Any:
        """Return `rows()` as a pandas data frame."""
        try:
            import pandas
        except ImportError:
            raise ArmfulError("to_frame() needs pandas. Install it, or use rows().") from None
        return pandas.DataFrame(self.rows())

    @cached_property
    def _report(self) -> "Report":
        from armful.adapters.experiments.report import Report

        return Report(self.study, self.outcomes)

    def plot(self, kind: str = "regret") -> "Figure":
        """Return a Matplotlib figure: "regret", "costs", "timeline" or "sweep"."""
        return self._report.draw_figure(kind)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML file at `path`."""
        check_outputs([Path(path)], [self._input_path])
        with open_text_output(Path(path)) as file:
            file.write(self._report.render_page(self._repr_html_()))

    def __str__(self) -> str:
        parts = [escape_control_characters(formatting.describe_study(self.study))]
        for section in self.build_sections():
            parts.append(f"{escape_control_characters(section.heading)}\n{section.table}")
            if section.advice:
                parts.append("\n".join(map(escape_control_characters, section.advice)))
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return "\n".join(
            [str(self), *(f"Note: {escape_control_characters(note)}" for note in self.notes)]
        )

    def _repr_html_(self) -> str:
        from armful.adapters.experiments.templates import render_template

        description, sections = formatting.describe_study(self.study), self.build_sections()
        return render_template(
            "summary.html", description=description, sections=sections, notes=self.notes
        )


class Replay(Results):
    """One policy's replay. The keys of `to_dict()` are attributes too, such as `regret`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "outcomes" or name not in self._summary:
            raise AttributeError(f"a Replay has no {name!r}")
        return self._summary[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._summary]

    @cached_property
    def _summary(self) -> dict[str, Any]:
        outcome, *with_more_memory = self.outcomes
        summary = {"policy": outcome.case.app.policy, **outcome.summarize()}
        if outcome.case.memory_mb is not None:
            summary["memory_mb"] = outcome.case.memory_mb
            summary["more_memory"] = [
                {
                    "memory_mb": other.case.memory_mb,
                    "cost": other.cost,
                    "saving": outcome.cost - other.cost,
                }
                for other in with_more_memory
            ]
        return summary

    def to_dict(self) -> dict[str, Any]:
        """Return what `armful replay --json` prints."""
        outcome, traces = self.outcomes[0], self.study.recording.traces
        if len(traces) == 1:
            return dict(self._summary)
        means = outcome.figures.mean(axis=0).tolist()
        return {**self._summary, "devices": self._build_device_rows(means)}

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each seed and device."""
        outcome = self.outcomes[0]
        return [
            {"seed": seed, **row}
            for seed, figures in enumerate(outcome.figures.tolist(), outcome.case.app.seed)
            for row in self._build_device_rows(figures)
        ]

    def _build_device_rows(self, figures: list[list[float]]) -> list[dict[str, Any]]:
        traces, best = self.study.recording.traces, self.outcomes[0].best_by_device
        return [
            {
                **({"device": device} if device else {}),
                "steps": len(traces[device]),
                **dict(zip(FIGURES, values, strict=True)),
                "best_arm": best_arm,
                "best_cost": best_cost,
                "regret": values[FIGURES.index("cost")] - best_cost,
            }
            for device, values, (best_arm, best_cost) in zip(traces, figures, best, strict=True)
        ]

    def build_sections(self) -> list[Section]:
        outcome = self.outcomes[0]
        advice = build_advice(self.outcomes)
        if outcome.case.memory_mb is not None and not advice:
            advice = ["More memory would save nothing: any set of arms within the capacity fits."]
        heading = f"{outcome.case.label} at {formatting.describe_setting(outcome)}"
        return [Section(heading, formatting.build_replay_table(outcome), advice)]


class Comparison(Results):
    """A sweep of policies and settings."""

    @property
    def advice(self) -> list[str]:
        """Whether each further slot, and each larger memory budget, is worth it."""
        sections = self.build_sections()
        return [
            f"{section.heading}. {line}" if len(sections) > 1 else line
            for section in sections
            for line in section.advice
        ]

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each policy and setting, with means over the seeds."""
        return [
            {
                "policy": outcome.case.label,
                **outcome.case.setting,
                **outcome.summarize(),
            }
            for outcome in self.outcomes
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return what `armful compare --json` prints."""
        return {"results": self.rows(), "advice": self.advice, "notes": self.notes}

    def build_sections(self) -> list[Section]:
        groups: dict[tuple[float, float | None], list[Outcome]] = {}
        for outcome in self.outcomes:
            groups.setdefault(outcome.case.costs, []).append(outcome)
        return [
            Section(
                f"At {formatting.describe_costs(costs)}; "
                f"{formatting.describe_best_arm(group[0])} costs "
                f"{formatting.format_amount(group[0].best_cost)}",
                formatting.build_sweep_table(group),
                build_advice(group),
            )
            for costs, group in groups.items()
        ]
