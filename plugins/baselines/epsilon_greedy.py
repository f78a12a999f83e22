"""ε-greedy, after sampling every arm once."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from armful import Floats
from armful.plugins.baselines.batched import BatchedPolicy


class EpsilonGreedy(BatchedPolicy):
    """Hosts the arms with the lowest mean loss, and a random arm with probability epsilon."""

    epsilon: Annotated[
        float, Meta(ge=0, le=1, description="The fraction of decisions that host a random arm.")
    ] = 0.1

    def compute_arm_scores(self, means: Floats) -> Floats:
        scores = np.where(self.counts > 0, means, -1.0)
        if self.rng.random() < self.epsilon:
            scores[self.rng.integers(len(scores))] = -1.0
        return scores
