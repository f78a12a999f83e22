"""The graph of the states and outcomes that `lookahead` has observed."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct, field

from armful import START, Floats, Ints, Path, StagedProblem, stored_as

Outcome = tuple[Path, str, str, str]
"""The `ran`, `feedback`, `action` and `gave` of a `TransitionCount`."""


@stored_as("armful.plugins.lookahead:TransitionGraph")
class TransitionGraph(Struct):
    """Indexes states and outcomes in the order of observation. State 0 is the end of a round."""

    states: dict[Path, dict[str, int]] = field(default_factory=dict)
    outcomes: dict[Outcome, int] = field(default_factory=dict)
    state_group_ids: dict[tuple[str, str], int] = field(default_factory=dict)
    """States with the same last action and feedback form a group, and share samples."""
    per_state: Ints = field(default_factory=lambda: np.array([[-1, 0]]))
    """Rows of a state's stage and its group id."""
    prices: Floats = field(default_factory=lambda: np.empty(0))
    """A row per state and a column per action. Infinite where the action is not available."""
    per_outcome: Ints = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """Rows of an outcome's cell (state × action count + action) and the state that it leads to."""

    @property
    def cells(self) -> Ints:
        """The cell of each outcome."""
        return self.per_outcome[:, 0]

    def copy(self) -> Self:
        """Return a graph that can be extended without changing this one."""
        states = {ran: dict(indices) for ran, indices in self.states.items()}
        arrays = self.per_state, self.prices, self.per_outcome  # replaced, never modified
        return type(self)(states, dict(self.outcomes), dict(self.state_group_ids), *arrays)

    def index_outcomes(self, outcomes: Sequence[Outcome], problem: StagedProblem) -> Ints:
        """Return the index of each of the distinct `outcomes`, adding those that are new."""
        indices = np.array([self.outcomes.get(outcome, -1) for outcome in outcomes], np.int64)
        if len(new := np.flatnonzero(indices < 0)):
            indices[new] = len(self.outcomes) + np.arange(len(new))
            self._add_outcomes([outcomes[position] for position in new.tolist()], problem)
        return indices

    def _add_outcomes(self, outcomes: Sequence[Outcome], problem: StagedProblem) -> None:
        actions, groups = problem.actions, self.state_group_ids
        per_state, per_outcome = list[list[int]](), list[int]()
        paths, action_indices = problem.paths, {name: i for i, name in enumerate(actions)}
        prices = [] if len(self.prices) else [[np.inf] * len(actions)]

        def index_state(ran: Path, feedback: str) -> int:
            if ran not in paths:
                return 0
            if feedback not in (indices := self.states.setdefault(ran, {})):
                indices[feedback] = len(self.per_state) + len(per_state)
                group = groups.setdefault((ran[-1] if ran else START, feedback), len(groups) + 1)
                per_state.append([len(ran), group])
                prices.append([problem.price(a) if a in paths[ran] else np.inf for a in actions])
            return indices[feedback]

        for ran, feedback, action, next_feedback in outcomes:
            self.outcomes[ran, feedback, action, next_feedback] = len(self.outcomes)
            cell = index_state(ran, feedback) * len(actions) + action_indices[action]
            per_outcome += cell, index_state((*ran, action), next_feedback)
        if per_state:
            self.per_state = np.vstack([self.per_state, per_state])
            self.prices = np.append(self.prices, prices).reshape(-1, len(actions))
        self.per_outcome = np.append(self.per_outcome, per_outcome).reshape(-1, 2)


class OutcomeCounts(NamedTuple):
    """The data on which a plan is based, with a row for each outcome of `graph`."""

    graph: TransitionGraph
    counts: Floats
    losses: Floats
    follow_ups: Floats | None = None
    """[outcome, next action, (count, total loss)], or None to use only each state's means."""
    device_count: float = 1.0
    """The effective number of devices that share the exploration, including this one."""
