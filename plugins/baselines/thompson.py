"""Thompson sampling with a Beta posterior for each arm."""

from armful import Floats
from armful.plugins.baselines.batched import BatchedPolicy


class Thompson(BatchedPolicy):
    """Hosts the arms whose sampled mean loss is lowest (Thompson sampling, in batches)."""

    def compute_arm_scores(self, means: Floats) -> Floats:
        # A loss of 0.3 counts as 0.3 of a failure: randomized rounding would only add variance.
        return self.rng.beta(1 + self.totals, 1 + self.counts - self.totals)
