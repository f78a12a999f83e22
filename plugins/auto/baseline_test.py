"""At capacity 1, a test of whether following the leader costs less than holding one arm.

If the best arm changes about as fast as a device can react, the device loads each new leader just
as it gets worse, and its own losses cannot show that. So while the leader keeps changing, one arm
is sometimes held for a long period, and the costs of the two strategies are compared.
"""

from math import sqrt

import numpy as np
from msgspec import Struct
from numpy.random import Generator

from armful.engine.core.arm_change import ArmChange
from armful.engine.core.arrays import Floats
from armful.engine.core.stored_names import stored_as

# A hold is expensive under real drift, and a shorter run gives too little evidence.
FIRST_TEST_STEP = 30_000
MIN_LEADER_CHANGES = 32
# In loss units. The comparison is noisy, so following must win by a margin for each change.
MARGIN_PER_CHANGE = 10.0
TOLERANCE = 1000.0
# Losses observed while following have a selection bias, so held steps have more weight.
HELD_WEIGHT = 20.0
# An arm's mean starts at the largest loss, with this weight.
PRIOR_WEIGHT = 50.0


@stored_as("armful.plugins.auto:BaselineTest")
class BaselineTest(Struct):
    """The costs of holding and of following. The comparison starts with the first hold."""

    arm_losses: Floats
    """For each arm: its weighted loss while hosted, and the weight."""
    leader: int = -1
    change_count: int = 0
    next_test_step: float = FIRST_TEST_STEP
    held_arm: int = 0
    held_from: int = 0
    held_until: int = 0
    held_loss: float = 0.0
    held_steps: int = 0
    following_cost: float = 0.0
    following_steps: int = 0

    def should_hold(self, step: int, leader: int, loss_unit: float, rng: Generator) -> bool:
        """Return whether to host `held_arm` at `step` instead of `leader`."""
        if step < self.held_until:
            return True
        if leader != self.leader:
            self.leader = leader
            self.change_count += 1
            self.add_following_cost(MARGIN_PER_CHANGE * loss_unit)
        mean_held_loss = self.held_loss / max(1, self.held_steps)
        excess = self.following_cost - self.following_steps * mean_held_loss
        excess -= loss_unit * (TOLERANCE + sqrt(step))
        if self.change_count >= MIN_LEADER_CHANGES and step >= self.next_test_step:
            self.change_count, self.next_test_step = 0, 1.5 * step
        elif excess > 0:
            # A change in all losses also causes an excess, and must not end following permanently.
            self.following_cost -= max(0.0, excess - loss_unit * sqrt(step) / 2)
        else:
            return False
        losses, weights = self.arm_losses.T
        self.held_arm = int(
            np.argmin((losses + PRIOR_WEIGHT * loss_unit) / (weights + PRIOR_WEIGHT))
        )
        # The length is random, so that no period in the data fits it.
        self.held_from, self.held_until = step, step + int((1 + rng.random()) * step ** (2 / 3))
        return True

    def add_following_cost(self, cost: float) -> None:
        """Count a switch or feedback `cost` that following has caused."""
        if self.held_steps:
            self.following_cost += cost

    def add_losses(self, arm: int, loss: float, step_count: int, start: int) -> None:
        """Count the total `loss` of `step_count` labels, from the lease that began at `start`."""
        is_held = self.held_from <= start < self.held_until
        weight = HELD_WEIGHT if is_held else 1.0
        self.arm_losses[arm, 0] += weight * loss
        self.arm_losses[arm, 1] += weight * step_count
        if is_held:
            self.held_loss += loss
            self.held_steps += step_count
        elif self.held_steps:
            self.following_cost += loss
            self.following_steps += step_count

    def adapt(self, change: ArmChange) -> None:
        """Restart the comparison, which was about other arms or costs."""
        self.arm_losses = change.carry(self.arm_losses, 0.0)
        self.held_until = self.held_steps = self.following_steps = 0
        self.held_loss = self.following_cost = 0.0
