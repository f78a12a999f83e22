"""The base of Thompson sampling, UCB and ε-greedy: mean losses, and one decision per batch."""

from math import ceil, isnan, sqrt
from typing import Annotated

import numpy as np
from msgspec import Meta

from armful import MAX_LEASE, ArmChange, Decision, Floats, Now, Observation, Policy, ServeRule

BatchSize = Annotated[int, Meta(ge=1, le=MAX_LEASE)]

# Per step, switching costs β / batch and reacting late costs in proportion to the batch, so the
# best batch grows as √β. The factor is about the best on real traces of 10,000 to 40,000 steps.
BATCH_AT_UNIT_COST = 150


class BatchedPolicy(Policy):
    """Hosts the arms with the lowest scores, and serves the one with the lowest mean loss."""

    max_open_leases = 8

    batch: Annotated[
        BatchSize | None,
        Meta(description=f"Steps per decision. If unset, {BATCH_AT_UNIT_COST} × √(switch cost)."),
    ] = None

    def compute_arm_scores(self, means: Floats) -> Floats:
        """Return a new array with a score per arm, from the posterior `means`. Lower is better."""
        raise NotImplementedError

    def start(self) -> None:
        self.counts: Floats = np.zeros(len(self.problem.arms))
        self.totals: Floats = np.zeros(len(self.problem.arms))

    def decide(self, now: Now) -> Decision:
        means = self._compute_posterior_means()
        arm_scores = self.compute_arm_scores(means)
        if self.problem.capacity > 1:
            # With the best arm hosted and served, exploring in the other slots adds no loss.
            arm_scores[means.argmin()] = -np.inf
        tie_breakers = self.rng.random(len(arm_scores))
        arms = np.lexsort((tie_breakers, arm_scores))[: self.problem.capacity]
        # Each mean is weighted by the smallest sample count, so the device moves quickly to a new
        # arm that is better, and does not alternate between two arms with many samples.
        serve_scores = means[arms] * (self.counts[arms].min() + 1)
        steps = self.batch or ceil(BATCH_AT_UNIT_COST * sqrt(self.problem.switch_cost))
        steps = min(max(1, steps), MAX_LEASE)
        return Decision(arms.tolist(), steps, ServeRule(scores=serve_scores.tolist()))

    def observe(self, observation: Observation) -> None:
        for slot, arm in enumerate(observation.decision.arms):
            losses = observation.losses[:, slot]
            total = losses.sum()
            if isnan(total):
                losses = losses[~np.isnan(losses)]
                total = losses.sum()
            self.counts[arm] += len(losses)
            self.totals[arm] += total

    def adapt(self, change: ArmChange) -> None:
        self.counts = change.carry(self.counts, 0.0)
        self.totals = change.carry(self.totals, 0.0)

    def explain(self) -> str:
        if not self.counts.any():
            return "no losses observed yet; arms are chosen at random"
        best = int(np.where(self.counts > 0, self._compute_posterior_means(), np.inf).argmin())
        return (
            f"{self.problem.arms[best]}: lowest mean loss "
            f"({self.totals[best] / self.counts[best]:.3f} over {self.counts[best]:.0f} steps); "
            f"{np.count_nonzero(self.counts)} of {len(self.counts)} arms sampled"
        )

    def _compute_posterior_means(self) -> Floats:
        """Under a uniform prior, so that an arm with no samples has a mean too."""
        return (self.totals + 1) / (self.counts + 2)
