"""The base class of staged policies."""

from armful.engine.core.policy import BasePolicy
from armful.engine.staged.observation import StagedObservation
from armful.engine.staged.plan import Plan
from armful.engine.staged.problem import StagedProblem


class StagedPolicy(BasePolicy[StagedProblem, Plan, StagedObservation]):
    """A policy that plans which actions a round runs, and when it stops."""

    kind = "staged"
