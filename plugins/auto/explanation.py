"""The one-line explanation of a decision, for `armful status`."""

from math import inf

from msgspec import Struct

from armful.engine.core.stored_names import stored_as
from armful.engine.hosting.problem import Problem
from armful.plugins.auto import layout as at

MAX_LISTED_ARMS = 4
_EXPLORATION_ROLES = {
    at.PROBE: "served briefly, to compare it with {leader}",
    at.AUDIT: "re-evaluated after a long time out of use",
    at.TRIAL: "new, served as a canary until its labels arrive",
    at.HOLD: "held, to test whether following the best arm repays its switch costs",
}


@stored_as("armful.plugins.auto:Explanation")
class Explanation(Struct, array_like=True):
    """The facts behind a decision. They are formatted only on request."""

    purpose: int
    leader: int
    explored_arm: int
    arms: list[int]
    scores: list[float]
    context_leaders: dict[str, int]
    """The arm that serves each context that has its own rule."""
    has_fixed_shares: bool
    feedback_count: int
    steps: int
    loss: float
    """The leader's estimated loss, or -1 without evidence."""
    loss_error: float
    is_lowest: bool
    """False if another arm's estimate is lower than the leader's."""
    peer_count: int

    def format(self, problem: Problem) -> str:
        """Return one clause for each hosted arm, followed by what else the decision does."""
        clauses = [
            f"{problem.arms[arm]}: {self._format_role(problem, arm, score)}"
            for arm, score in zip(self.arms[:MAX_LISTED_ARMS], self.scores, strict=False)
        ]
        if len(self.arms) > MAX_LISTED_ARMS:
            clauses.append(f"{len(self.arms) - MAX_LISTED_ARMS} more hosted")
        if self.feedback_count:
            clauses.append(f"full feedback on {self.feedback_count} of {self.steps} steps")
        if self.peer_count:
            clauses.append(
                f"uses labels of {self.peer_count} other device" + "s" * (self.peer_count > 1)
            )
        if self.purpose == at.WAIT:
            clauses.append("no labels are arriving")
        return "; ".join(clauses)

    def _format_role(self, problem: Problem, arm: int, score: float) -> str:
        contexts = [name for name, leader in self.context_leaders.items() if leader == arm]
        if arm == self.leader:
            return self._format_leader(problem)
        if contexts:
            listed = ", ".join(map(repr, contexts[:3]))
            more = f" and {len(contexts) - 3} more" if len(contexts) > 3 else ""
            return f"lowest estimated loss in context {listed}{more}"
        if score == inf:
            return "hosted, not served" if self.has_fixed_shares else "hosted in shadow"
        if arm == self.explored_arm:
            return _EXPLORATION_ROLES[self.purpose].format(leader=problem.arms[self.leader])
        if self.has_fixed_shares:
            return "serves a share of the requests, to be evaluated"
        return "serves while its recent losses are the lowest"

    def _format_leader(self, problem: Problem) -> str:
        is_default = self.leader == problem.default_arm
        if self.loss < 0:
            return "default arm" if is_default else "initial choice, with no labels yet"
        estimate = f"({self.loss:.2g} ± {self.loss_error:.1g})"
        if self.is_lowest:
            return f"lowest estimated loss {estimate}"
        if is_default:
            return f"default arm {estimate}, until another is shown to be better"
        return f"lowest estimated cost, including switch costs; estimated loss {estimate[1:-1]}"
