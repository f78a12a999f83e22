"""A device's accumulated costs."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from msgspec import Struct


class Ledger(Struct):
    """Running totals. Each charge is priced when it is made, so costs may change later."""

    steps: int = 0
    """The number of steps, or rounds of a staged app, whose loss is known."""
    loss: float = 0.0
    switches: int = 0
    switching_cost: float = 0.0
    feedback_requests: int = 0
    requesting_cost: float = 0.0
    spent: float = 0.0
    """The budget that a staged app's actions used."""
    spending_cost: float = 0.0

    @property
    def cost(self) -> float:
        """The total cost, in units of scaled loss."""
        return self.loss + self.switching_cost + self.requesting_cost + self.spending_cost

    def charge_steps(self, loss: float, steps: int = 1) -> None:
        """Add `steps` labelled steps whose scaled losses sum to `loss`."""
        self.steps += steps
        self.loss += loss

    def charge_each_step(self, losses: Sequence[float]) -> None:
        """Add one step for each of `losses`. The total does not depend on how they are batched."""
        self.steps += len(losses)
        self.loss = reduce(add, losses, self.loss)

    def charge_switch(self, price: float) -> None:
        """Add one model load that costs `price`."""
        self.switches += 1
        self.switching_cost += price

    def charge_feedback(self, price: float) -> None:
        """Add one full feedback that costs `price`."""
        self.feedback_requests += 1
        self.requesting_cost += price

    def charge_spending(self, spent: float, weight: float) -> None:
        """Add `spent` units of a staged app's budget, at a cost of `weight` each."""
        self.spent += spent
        self.spending_cost += weight * spent
