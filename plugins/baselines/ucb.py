"""UCB1 (Auer, Cesa-Bianchi and Fischer, 2002). It minimizes losses, so it uses lower bounds."""

from math import log
from typing import Annotated

import numpy as np
from msgspec import Meta

from armful import Floats
from armful.plugins.baselines.batched import BatchedPolicy

_UNSAMPLED_ARM_SCORE = -1e300


class Ucb(BatchedPolicy):
    """Hosts the arms with the lowest confidence bounds on their mean loss (UCB, in batches)."""

    exploration: Annotated[
        float, Meta(ge=0, le=1e6, description="The c in c × √(ln t / n). UCB1 has √2.")
    ] = 0.25

    def compute_arm_scores(self, means: Floats) -> Floats:
        width = np.sqrt(log(max(1.0, self.counts.sum())) / np.maximum(self.counts, 1))
        return np.where(self.counts > 0, means - self.exploration * width, _UNSAMPLED_ARM_SCORE)
