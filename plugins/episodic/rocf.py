"""ROCF: Algorithm 3 of Shi, Lin and Jiao, "Power-of-2-Arms for Bandit Learning With Switching
Costs". Steps and equations have the paper's numbers."""

from math import exp, floor, log, sqrt
from typing import Annotated

from msgspec import Meta

from armful import Decision, Floats, Observation
from armful.plugins.episodic.base import EpisodeSchedule, EpisodicPolicy, LeaseNote, Rate, StepCount
from armful.plugins.episodic.importance_sampling import (
    get_losses_before,
    sample_arm,
    sum_scored_losses,
)


class Rocf(EpisodicPolicy):
    """Hosts one arm per episode, and buys full feedback if it is cheap (the paper's ROCF)."""

    eta: Annotated[Rate | None, Meta(description="Learning rate. If unset, the paper's (22a).")] = (
        None
    )
    tau: Annotated[
        StepCount | None, Meta(description="Steps per episode. If unset, the paper's (22b).")
    ] = None

    def get_feedback_cost(self) -> float | None:
        """Return β₂, or None to use no full feedback."""
        return self.problem.feedback_cost

    def compute_schedule(self) -> EpisodeSchedule:
        """(22)."""
        k, horizon = len(self.problem.arms), self.horizon
        log_k = log(max(2, k))
        bandit_cost, feedback_cost = 3 / 4 * k * self.problem.switch_cost, self.get_feedback_cost()
        self.buys_feedback = feedback_cost is not None and feedback_cost < bandit_cost
        # Departure: without full feedback (22b) prints f = 9β₂²/(16K). Appendix G has
        # 9β₁²/(16K), which is cost²/K³.
        cost, divisor = (feedback_cost or 0.0, 1) if self.buys_feedback else (bandit_cost, k)
        # Departure: η is unbounded as the cost approaches 0, so use at least the cost where τ = 1.
        cost = max(cost, sqrt(divisor**3 * log_k / horizon))
        eta = cost ** (-1 / 3) * log_k ** (2 / 3) * horizon ** (-2 / 3)
        tau = max(1, floor((cost**2 * horizon / log_k) ** (1 / 3) / divisor))
        return EpisodeSchedule(self.eta or eta, self.tau or tau)

    def begin_episode(self, *, is_first: bool) -> None:
        # Step 1. With full feedback this is the shrinking dartboard: the arm is kept with the
        # probability w[u] / w[u - 1].
        if is_first or not self.buys_feedback or self.rng.random() >= self._compute_weight_ratio():
            self.arm, self.probability = sample_arm(self.compute_weights(), self.rng)
        self.log_weight_before: float = self.log_weights.item(self.arm)
        # Step 2.
        self.feedback_at = (
            int(self.rng.random() * self.schedule.part_steps) if self.buys_feedback else -1
        )

    def build_decision(self, part: int, offset: int, steps: int) -> Decision:
        # Step 3.
        feedback_offset = self.feedback_at - offset
        return Decision(
            (self.arm,),
            steps,
            full_feedback_at=(feedback_offset,) if 0 <= feedback_offset < steps else (),
            note=LeaseNote(self.episode, steps, self.probability),
        )

    def add_estimate(self, observation: Observation, note: LeaseNote, losses: Floats) -> None:
        # Step 4. `EpisodicPolicy` applies (19) once the episode's labels are complete.
        if not self.buys_feedback:
            served_loss = sum_scored_losses(get_losses_before(observation, note.counted_steps))
            losses[observation.decision.arms[0]] += served_loss / note.probability  # (18)
        elif len(observation.feedback):
            losses += self._estimate_from_feedback(observation)

    def observe(self, observation: Observation) -> None:
        if observation.decision.note is None and len(observation.feedback):
            # The engine replaced the decision, but full feedback does not depend on the arm.
            self.log_weights -= self.schedule.rate * self._estimate_from_feedback(observation)
        super().observe(observation)

    def explain(self) -> str:
        if self.episode < self.first_episode:
            return ""
        source = "one full feedback" if self.buys_feedback else "that arm's losses"
        return (
            f"episode {self.episode}: {self.problem.arms[self.arm]} was drawn with probability "
            f"{self.probability:.2f}; learning from {source} in {self.schedule.step_count} steps"
        )

    def _estimate_from_feedback(self, observation: Observation) -> Floats:
        """(21). Departure: as printed it lacks the factor τ, on which Appendix G relies."""
        losses: Floats = self.schedule.part_steps * observation.feedback[0]
        return losses

    def _compute_weight_ratio(self) -> float:
        return exp(self.log_weights.item(self.arm) - self.log_weight_before)
