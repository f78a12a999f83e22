"""The base class of hosting policies."""

from armful.engine.core.policy import BasePolicy
from armful.engine.hosting.decision import Decision, Observation
from armful.engine.hosting.problem import Problem


class Policy(BasePolicy[Problem, Decision, Observation]):
    """A policy that decides which arms to host."""

    kind = "hosting"
