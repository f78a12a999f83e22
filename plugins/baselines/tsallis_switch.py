"""Tsallis-Switch: Rouyer, Seldin and Cesa-Bianchi, "An Algorithm for Stochastic and Adversarial
Bandits with Switching Costs" (2021). It is Tsallis-INF over blocks of increasing length."""

from math import ceil, sqrt

import numpy as np

from armful import MAX_LEASE, ArmChange, Decision, Floats, Now, Observation, Policy, ServeRule
from armful.plugins.episodic.importance_sampling import (
    get_losses_before,
    reindex_losses,
    sample_arm,
    sum_scored_losses,
)


def compute_tsallis_probabilities(losses: Floats, rate: float) -> Floats:
    """Return pᵢ = 4 / (η (Cᵢ − ν))² for cumulative `losses` C and `rate` η. ν normalizes them."""
    # These are 1/√pᵢ. Newton's method on (Σp)^(-1/2), which is concave and almost linear in ν,
    # converges from below in a few iterations.
    roots = 1 + rate / 2 * (losses - losses.min())
    while True:
        probabilities: Floats = 1 / (roots * roots)
        total = float(probabilities.sum())
        if total < 1 + 1e-9:
            return probabilities / total
        roots += (total**1.5 - total) / (probabilities / roots).sum()


class TsallisSwitch(Policy):
    """Serves one arm per block, in blocks that grow with time and the switch cost."""

    def start(self) -> None:
        self.losses: Floats = np.zeros(len(self.problem.arms))
        self.block = self.steps_left = 0
        self.drawn: tuple[int, float] | None = None
        """This block's arm, and the probability with which it was drawn."""

    def decide(self, now: Now) -> Decision:
        if self.drawn is None or not self.steps_left:
            self.block += 1
            length = 1.5 * self.problem.switch_cost * sqrt(self.block / len(self.losses))
            rate = 2 * sqrt(2 / self.block) / (length + 1)
            self.drawn = sample_arm(compute_tsallis_probabilities(self.losses, rate), self.rng)
            self.steps_left = max(1, ceil(length))
        arm, probability = self.drawn
        steps = min(self.steps_left, MAX_LEASE)
        self.steps_left -= steps
        # Departure: spare slots keep the most probable hosted arms, which saves switches. Their
        # initial scores are too high for them to be served.
        spare_arms = sorted(set(now.hosted) - {arm}, key=self.losses.item)
        del spare_arms[self.problem.capacity - 1 :]
        serve = ServeRule(scores=[0.0] + [float(steps)] * len(spare_arms))
        return Decision([arm, *spare_arms], steps, serve, note=probability)

    def observe(self, observation: Observation) -> None:
        decision = observation.decision
        if decision.note is not None:
            served_losses = get_losses_before(observation, decision.steps)[:, 0]
            self.losses[decision.arms[0]] += sum_scored_losses(served_losses) / decision.note

    def adapt(self, change: ArmChange) -> None:
        self.losses = reindex_losses(change, self.losses)
        self.drawn = None

    def explain(self) -> str:
        if self.drawn is None:
            return ""
        arm, probability = self.drawn
        name = self.problem.arms[arm]
        return f"block {self.block}: {name} was drawn with probability {probability:.2f}"
