"""Feedback Adaptive Learning, reconstructed from the proof for "Staged Multi-armed Bandits".

A cell is the proof's (x, t, a): the last feedback with the action that gave it, the stage, and
an action. While an available cell has fewer than D ln(ρ/δ) samples, FAL plays one such cell at
random and stops. Otherwise it plays the action after which stopping has cost least, or stops.
"""

from math import ceil, inf, log, pi, sqrt
from typing import Annotated, Any

from msgspec import Meta

from armful import START, ArmChange, Now, Path, Plan, Rule, StagedObservation, StagedPolicy

StageKey = tuple[int, str]
"""The stage, counted from 0, and the action that ran last."""
Cells = dict[str | None, list[float]]
"""One state's sample count and total loss for each action. The key None means stopping."""
Quotas = dict[tuple[StageKey, str | None], dict[str, int]]
"""One lease's exploration quotas by state. A feedback of None stands for all unseen ones."""

_EMPTY_CELL = (0.0, 0.0)
_MAX_LEASE_ROUNDS = 2000
_RENAMED_IN_VERSION_2 = {
    "unanswered": "pending_quotas",
    "most_feedbacks": "max_feedback_count",
    "wanted": "required_sample_count",
    "short": "undersampled_cell_count",
}


class Fal(StagedPolicy):
    """Explores each cell up to a threshold, then runs the best next action (greedy)."""

    state_version = 2

    d: Annotated[
        float, Meta(gt=0, le=1e12, description="The D in the threshold of D ln(ρ/δ) samples.")
    ] = 10.0
    gap: Annotated[
        float | None,
        Meta(description="The least gap Δ between mean costs. If given, D is the proof's 4/Δ²."),
    ] = None
    epsilon: Annotated[
        float, Meta(ge=1e-100, lt=1, description="The probability ε that the proof's bound fails.")
    ] = 0.05

    def __post_init__(self) -> None:
        if self.gap is not None and not 1e-6 <= self.gap <= 1:
            raise ValueError("gap must be from 0.000001 to 1")

    @classmethod
    def migrate_state(cls, version: int, attributes: dict[str, Any]) -> dict[str, Any]:
        return {_RENAMED_IN_VERSION_2.get(name, name): v for name, v in attributes.items()}

    def start(self) -> None:
        self.cells: dict[StageKey, dict[str, Cells]] = {}
        self.pending_quotas: dict[int, Quotas] = {}
        """The quotas of the leases that have had no label yet, by their first round."""
        self.max_feedback_count = 1
        self.required_sample_count = self.undersampled_cell_count = 0

    def compute_threshold(self, round_number: int) -> float:
        """Return D ln(ρ/δ) for ρ = `round_number`. F is the most feedbacks seen from one action."""
        d = self.d if self.gap is None else 4 / self.gap**2
        size = self.max_feedback_count * len(self.problem.actions) * self.problem.stages
        delta = sqrt(self.epsilon / (2 * pi**2 / 6 * size))
        return d * log(round_number / delta)

    def decide(self, now: Now) -> Plan:
        # The threshold of the lease's first round, so that no later round exceeds its own.
        self.required_sample_count = ceil(self.compute_threshold(now.step + 1))
        steps = min(16 + now.step // 16, _MAX_LEASE_ROUNDS)
        rules, quotas, paths = [], Quotas(), list[Path]([()])
        for ran in paths:
            stage, offers = _get_stage_key(ran), self.problem.offers(ran)
            for feedback, cells in [(None, Cells()), *self.cells.get(stage, {}).items()]:
                deficits = {a: self._compute_deficit(stage, feedback, a, cells) for a in offers}
                explore = {action: min(count, steps) for action, count in deficits.items() if count}
                quotas.setdefault((stage, feedback), {}).update(explore)
                best = self._find_best_action(ran, cells)
                rules.append(Rule(ran, feedback, best, explore))
                if best and (path := (*ran, best)) not in paths and self.problem.offers(path):
                    paths.append(path)
        if any(quotas.values()):
            self.pending_quotas[now.step] = quotas
        self.undersampled_cell_count = sum(
            len(quota) for (_, feedback), quota in quotas.items() if feedback is not None
        )
        return Plan(rules, steps, stop_after_exploring=True)

    def _compute_deficit(
        self, stage: StageKey, feedback: str | None, action: str, cells: Cells
    ) -> int:
        """Return the samples that the cell lacks, less those whose labels may still arrive."""
        deficit = self.required_sample_count - int(cells.get(action, _EMPTY_CELL)[0])
        for quotas in self.pending_quotas.values():
            if deficit <= 0:
                break
            deficit -= quotas.get((stage, feedback), quotas.get((stage, None), {})).get(action, 0)
        return max(deficit, 0)

    def _find_best_action(self, ran: Path, cells: Cells) -> str | None:
        best, min_cost = (None if ran else self.problem.actions[0]), inf
        for action in (None, *self.problem.offers(ran)):
            if cell := cells.get(action):
                cost = cell[1] / cell[0] + (self.problem.price(action) if action else 0.0)
                if cost < min_cost:
                    best, min_cost = action, cost
        return best

    def observe(self, observation: StagedObservation) -> None:
        self.pending_quotas = {
            start: quotas
            for start, quotas in self.pending_quotas.items()
            if start > observation.start
        }
        # Every stage is counted, not only a round's last: which is last depends on the outcome.
        # Each is also a sample of stopping after it, so stopping needs no exploration.
        for transition in observation.tallies():
            ran, action = transition.ran, transition.action
            action_cell = (_get_stage_key(ran), transition.feedback, action)
            stop_cell = ((len(ran) + 1, action), transition.gave, None)
            for stage, feedback, choice in (action_cell, stop_cell):
                states = self.cells.setdefault(stage, {})
                cell = states.setdefault(feedback, {}).setdefault(choice, [0.0, 0.0])
                cell[0] += transition.count
                cell[1] += transition.loss
        self.max_feedback_count = max(map(len, self.cells.values()), default=1)

    def adapt(self, change: ArmChange) -> None:
        pairs = zip(self.problem.actions, change.previous, strict=True)
        retained = {None, START, *(action for action, old_index in pairs if old_index is not None)}
        self.pending_quotas = {}
        self.cells = {
            stage: {
                feedback: retained_cells
                for feedback, cells in states.items()
                if (retained_cells := {a: cell for a, cell in cells.items() if a in retained})
            }
            for stage, states in self.cells.items()
            if stage[1] in retained
        }

    def explain(self) -> str:
        if not self.cells:
            return "no labelled rounds yet; exploring"
        return (
            f"exploring {self.undersampled_cell_count} (state, action) pairs that have fewer than "
            f"{self.required_sample_count} samples; greedy elsewhere"
        )


def _get_stage_key(ran: Path) -> StageKey:
    return len(ran), ran[-1] if ran else START
