"""What a staged replay returns."""

from dataclasses import dataclass
from typing import Any

from armful.adapters.common.terminal import escape_control_characters, format_count
from armful.adapters.experiments.formatting import TextTable, format_amount


@dataclass(frozen=True, repr=False)
class StagedReplay:
    """Totals over the rounds, as means over the seeds."""

    policy: str
    rounds: int
    seeds: int
    loss: float
    spent: float
    cost: float
    margin: float | None
    """Half the width of the 95% interval of `cost`. None for one seed."""
    best_first_cost: float
    best_plan_cost: float
    best_plan_exact: bool
    """False if `best_plan_cost` is that of the best plan that a search found."""
    runs: dict[str, float]
    """How often each action ran."""
    notes: list[str]

    @property
    def regret(self) -> float:
        """Against best-first. It is negative when planning beats that baseline."""
        return self.cost - self.best_first_cost

    def to_dict(self) -> dict[str, Any]:
        """What `armful replay --json` prints."""
        figures = {name: value for name, value in vars(self).items() if name != "notes"}
        return {**figures, "regret": self.regret}

    def __str__(self) -> str:
        lines = [
            ("loss", self.loss, None),
            (f"spending ({format_amount(self.spent)} spent)", self.cost - self.loss, None),
            ("cost", self.cost, self.margin),
            ("best-first", self.best_first_cost, None),
            ("best plan" if self.best_plan_exact else "best plan found", self.best_plan_cost, None),
            ("regret against best-first", self.regret, self.margin),
        ]
        rows = [
            [name, format_amount(x, margin), f"{x / self.rounds:z.4f}"] for name, x, margin in lines
        ]
        shares = [[action, f"{runs / self.rounds:.1%}"] for action, runs in self.runs.items()]
        heading = f"{escape_control_characters(self.policy)}: {format_count(self.rounds, 'round')}"
        if self.seeds > 1:
            heading += f", means of {self.seeds} seeds ± 95% interval"
        costs, actions = (
            TextTable(["", "total", "per round"], rows),
            TextTable(["action", "ran in"], shares),
        )
        return f"{heading}\n{costs}\n\n{actions}"

    def __repr__(self) -> str:
        return "\n".join(
            [str(self), *(f"Note: {escape_control_characters(note)}" for note in self.notes)]
        )
