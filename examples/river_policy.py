"""River's Thompson sampling as an Armful policy.

    armful check examples/river_policy.py:RiverThompson
    armful replay losses.csv --policy examples/river_policy.py:RiverThompson

The River object is the state. Armful saves it as it is, and so the policy survives a restart.
River's other bandits keep compiled statistics, for which the class needs `trusts = ("river",)`.
"""

from math import isnan

from river import bandit, proba

from armful import ArmChange, Decision, Now, Observation, Policy


class RiverThompson(Policy):
    """Fills the slots by pulling River's Thompson sampler once for each."""

    steps: int = 100

    def start(self) -> None:
        self.bandit = bandit.ThompsonSampling(proba.Beta(), seed=int(self.rng.integers(2**32)))

    def decide(self, now: Now) -> Decision:
        candidates = list(self.problem.arms)
        hosted = []
        for _ in range(self.problem.capacity):
            name = str(self.bandit.pull(candidates))
            candidates.remove(name)
            hosted.append(self.problem.arms.index(name))
        return Decision(hosted, self.steps)

    def observe(self, observation: Observation) -> None:
        # River needs rewards of 0 or 1. Randomized rounding preserves the mean.
        rewards = self.rng.random(observation.losses.shape) >= observation.losses
        for slot, arm in enumerate(observation.decision.arms):
            for loss, reward in zip(
                observation.losses[:, slot].tolist(), rewards[:, slot].tolist(), strict=True
            ):
                if not isnan(loss):
                    self.bandit.update(self.problem.arms[arm], reward)

    def adapt(self, change: ArmChange) -> None:
        """River identifies arms by name, so nothing needs reindexing."""
