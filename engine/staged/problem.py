"""The staged problem as a policy sees it."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from math import fsum
from operator import index

from msgspec import Struct

from armful.engine.core.arm_change import ArmChange
from armful.engine.core.fleet import ArmKey
from armful.engine.core.policy import MAX_LEASE, Needs
from armful.engine.core.stored_names import stored_as
from armful.engine.protocol.errors import InvalidDecisionError
from armful.engine.protocol.feedback import START
from armful.engine.protocol.staged_messages import Path, Rule
from armful.engine.staged.plan import MAX_RULES, Plan

MAX_PATHS = 5000
"""The limit on the number of action sequences after which a round can continue."""

_ROUNDING_TOLERANCE = 1 + 1e-12  # so that 0.1 and 0.2 fit a budget of 0.3


def fits_budget(spends: Sequence[float], budget: float | None) -> bool:
    """Return whether the sum of `spends` is within `budget`. None means no limit."""
    return budget is None or fsum(spends) <= budget * _ROUNDING_TOLERANCE


@stored_as("armful.engine.staged.problem:StagedProblem")
class StagedProblem(Struct, frozen=True, dict=True):
    """A round runs up to `stages` different actions within `budget`.

    It costs the last action's scaled loss, plus `cost_weight` times what it spent.
    """

    actions: tuple[str, ...]
    """The actions that fit the budget, cheapest first."""
    spends: dict[str, float]
    stages: int
    budget: float | None
    cost_weight: float
    bins: dict[str, tuple[float, ...]] = {}
    """The edges for each action, or for "start", whose numeric feedbacks are binned."""

    def offers(self, ran: Path) -> tuple[str, ...]:
        """Return the actions that may follow `ran`, cheapest first."""
        return self.paths.get(ran, ())

    def price(self, action: str) -> float:
        """Return the cost of running `action`, in units of scaled loss."""
        return self.cost_weight * self.spends[action]

    @cached_property
    def paths(self) -> Mapping[Path, tuple[str, ...]]:
        """Every `ran` that has offers, shortest first, with those offers."""
        spends = tuple((action, self.spends[action]) for action in self.actions)
        return _enumerate_paths(spends, self.stages, self.budget)

    @cached_property
    def arm_keys(self) -> tuple[ArmKey, ...]:
        """Each action's name, with the bin edges that define its feedbacks as its version."""
        start_edges = self.bins.get(START)
        return tuple((name, repr((self.bins.get(name), start_edges))) for name in self.actions)

    def find_unmet_requirement(self, needs: Needs) -> str:
        """Return "", because `needs` applies only to hosting problems."""
        return ""

    def restore_decision(self, plan: Plan) -> Plan:
        """Return a stored `plan` with the Python types that `validate_decision` gave it."""
        return self.validate_decision(plan) if plan.rules else Plan((), plan.steps)

    def get_arm_change(self, previous: "StagedProblem") -> ArmChange:
        """Return the mapping from the actions of `previous`. Changed bins make an action new."""
        indices = {key: index for index, key in enumerate(previous.arm_keys)}
        return ArmChange([indices.get(key) for key in self.arm_keys])

    def validate_decision(self, plan: Plan) -> Plan:
        """Return `plan` with plain Python values, or raise `InvalidDecisionError`."""
        if not isinstance(plan, Plan):
            raise InvalidDecisionError(f"decide() must return a Plan, not {plan!r}")
        try:
            steps = index(plan.steps)
            if len(plan.rules) > MAX_RULES:
                raise InvalidDecisionError(
                    f"a plan may have at most {MAX_RULES} rules, not {len(plan.rules)}. "
                    "Use fewer bins or stages."
                )
            rules = tuple(map(self._validate_rule, plan.rules))
        except (TypeError, ValueError, AttributeError) as error:
            raise InvalidDecisionError(
                "steps must be a whole number, and rules a list of "
                f"Rule(ran, feedback, next, explore) with whole quotas: {error}"
            ) from None
        if not 0 < steps <= MAX_LEASE:
            raise InvalidDecisionError(f"steps must be from 1 to {MAX_LEASE}, not {steps}")
        states = {(rule.ran, rule.feedback) for rule in rules}
        if len(states) < len(rules):
            raise InvalidDecisionError("two rules have the same `ran` and `feedback`")
        if ((), None) not in states:
            raise InvalidDecisionError("a plan needs Rule((), None, action), to begin any round")
        return Plan(rules, steps, bool(plan.stop_after_exploring), plan.note)

    def _validate_rule(self, rule: Rule) -> Rule:
        ran, feedback, action, explore = tuple(rule.ran), rule.feedback, rule.next, rule.explore
        if not (feedback is None or isinstance(feedback, str)):
            raise InvalidDecisionError(
                f"feedback must be text, as a tally gives it, or None: {rule}"
            )
        if (offers := self.paths.get(ran)) is None:
            if not all(name in self.spends for name in ran):
                raise InvalidDecisionError(
                    f"ran must be a tuple of names from {self.actions}: {rule}"
                )
            offers = ()
        if action is None and not ran:
            raise InvalidDecisionError(f"a round cannot stop before it has run an action: {rule}")
        for name in explore if action is None else (action, *explore):
            if name not in offers:
                raise InvalidDecisionError(
                    f"{name!r} cannot follow {ran} within the budget and the stages. "
                    f"Choose from problem.offers(ran), here {offers}."
                )
        # The copies hold no NumPy values, which could not be sent.
        quotas = {}
        for name, quota in explore.items():
            if (quota := index(quota)) > 0:
                quotas[str(name)] = quota if quota < MAX_LEASE else MAX_LEASE
        return Rule(
            tuple(map(str, ran)), feedback and str(feedback), action and str(action), quotas
        )


@lru_cache(maxsize=64)
def _enumerate_paths(
    spends: tuple[tuple[str, float], ...], stages: int, budget: float | None
) -> dict[Path, tuple[str, ...]]:
    paths: dict[Path, tuple[str, ...]] = {}
    frontier: list[tuple[Path, tuple[float, ...]]] = [((), ())]
    for ran, spent in frontier:
        offers = {a: s for a, s in spends if a not in ran and fits_budget((*spent, s), budget)}
        if offers:
            paths[ran] = tuple(offers)
        if len(paths) > MAX_PATHS:
            raise ValueError(
                f"the actions can run in over {MAX_PATHS} orders before the last stage. "
                "Lower stages or the budget, or list fewer actions"
            )
        if len(ran) + 1 < stages:
            frontier += [((*ran, action), (*spent, spend)) for action, spend in offers.items()]
    return paths
