"""The loss of each action by the outcome that preceded it, which only a fleet's plans use.

A state has only the last feedback. If an earlier one is informative too, a state's mean losses
depend on the rules that lead to it. One device has too few samples to correct for that.
"""

from math import exp

import numpy as np
from msgspec import Struct

from armful import Floats, StagedObservation, stored_as
from armful.plugins.lookahead.model import Outcome, TransitionGraph
from armful.plugins.lookahead.statistics import LONGEST_WINDOW_ROUNDS


@stored_as("armful.plugins.lookahead:FollowUps")
class FollowUps(Struct):
    sums: Floats
    """[outcome, action, (count, total loss)], for the outcomes that lead to a state, in order."""

    def update(
        self, observation: StagedObservation, graph: TransitionGraph, tallied: dict[Outcome, int]
    ) -> None:
        """Add the rounds of `observation`. `tallied` has the index of each outcome in it."""
        actions, feedbacks = observation.actions, observation.feedbacks
        action_count, next_of = self.sums.shape[1], graph.per_outcome[:, 1]
        rows = np.cumsum(next_of > 0) - 1
        sums = np.zeros((rows[-1] + 1, action_count, 2))
        sums[: len(self.sums)] = self.sums * exp(-len(actions) / LONGEST_WINDOW_ROUNDS)
        self.sums = sums
        if not len(rounds := np.flatnonzero(actions[:, 1:2] >= 0)):
            return
        codes = {name: code for code, name in enumerate(observation.feedback_names)}
        indices = np.array(list(tallied.values()))
        keys = graph.cells[indices] * len(codes) + [codes[outcome[3]] for outcome in tallied]
        order = keys.argsort()
        states = np.array([graph.states[()].get(name, 0) for name in codes])[feedbacks[rounds, 0]]
        for stage in range(1, actions.shape[1]):
            continues = actions[rounds, stage] >= 0
            rounds = rounds[continues]
            cells = states[continues] * action_count + actions[rounds, stage - 1]
            positions = keys[order].searchsorted(cells * len(codes) + feedbacks[rounds, stage])
            outcomes = indices[order][positions]
            targets = rows[outcomes] * action_count + actions[rounds, stage]
            for field, values in enumerate((None, observation.losses[rounds, stage])):
                sums.reshape(-1, 2)[:, field] += np.bincount(targets, values, sums.size // 2)
            states = next_of[outcomes]

    def expand(self, graph: TransitionGraph) -> Floats:
        """Return `sums` with a row for every outcome of `graph`."""
        expanded = np.zeros((len(graph.outcomes), *self.sums.shape[1:]))
        expanded[np.flatnonzero(graph.per_outcome[:, 1])[: len(self.sums)]] = self.sums
        return expanded
