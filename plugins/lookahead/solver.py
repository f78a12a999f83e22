"""Planning for `lookahead`: backward induction, on the estimates and on posterior draws.

Arrays have the axes (state, choice, draw). Draw 0 is the posterior mean.
"""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.random import Generator
from numpy.typing import NDArray

from armful import Floats, Ints
from armful.plugins.lookahead.model import OutcomeCounts, TransitionGraph
from armful.plugins.lookahead.posterior import (
    DRAW_COUNT,
    draw_losses,
    estimate_deviations,
    sum_rows,
)

# A draw's demand counts in full if its gain is this many times the estimated cost of exploring.
_FULL_DEMAND_RATIO = 3.0
# In units of cost per round.
_TEMPERATURES = (0.01, 0.001)


class Solution(Struct):
    choices: Ints
    """The best plan under the estimates: for each state, an action's index or -1 to stop."""
    visits: Floats
    """The fraction of rounds that reach each state under this plan."""
    cost: float
    demand: Floats
    """The fraction of rounds in which the draws' optimal plans run each action in each state."""
    support: Floats
    """The fraction of draws in which each action is best in each state."""
    samples: Floats
    """The discounted sample count of each state and action."""


def solve_plan(data: OutcomeCounts, weights: Floats, rng: Generator) -> Solution:
    """Plan from `data`. `weights` has the weight of one sample of each outcome."""
    graph = data.graph
    planner = _Planner(graph, data.counts)
    losses = draw_losses(data, weights, planner.probabilities, rng)
    stop, immediate = losses[:, 0], losses[:, 1:] + graph.prices[:, :, None]
    stop[planner.is_first] = np.inf
    if data.follow_ups is None:
        run = planner.induce_backward(stop, immediate)
    else:
        # A state's best action depends on the outcomes that lead to it, and so on the earlier
        # rules. Start as if each outcome had a rule of its own, and anneal towards one plan.
        deviations = estimate_deviations(data, weights, losses[:, :, 0])
        run = planner.induce_backward(stop, immediate, deviations)
        for temperature in _TEMPERATURES:
            excess = run - np.minimum(stop, run.min(axis=1))[:, None]
            flows = planner.propagate_forward(np.exp(-np.minimum(excess / temperature, 60.0)))[1]
            run = planner.induce_backward(stop, immediate, deviations, flows + 1e-300)
    choices = _choose_actions(stop, run)
    chosen = choices[:, None] == np.arange(run.shape[1])[:, None]
    reach = planner.propagate_forward(chosen)[0]

    planned = np.where(choices[:, :1] < 0, stop, run[np.arange(len(run)), choices[:, 0]])
    saving = planned[:, None] - run
    gain_ratio = np.maximum(saving[:, :, 1:], 0.0) / (1e-12 - _FULL_DEMAND_RATIO * saving[:, :, :1])
    demand = (reach[:, None, 1:] * chosen[:, :, 1:] * np.minimum(gain_ratio, 1.0)).mean(axis=2)
    cost = reach[planner.is_first, 0] @ planned[planner.is_first, 0]
    return Solution(choices[:, 0], reach[:, 0], cost, demand, chosen.mean(axis=2), planner.samples)


def _choose_actions(stop: Floats, run: Floats) -> Ints:
    return np.where(run.min(axis=1) < stop, run.argmin(axis=1), -1)


class _Planner:
    """The passes over a graph's stages, with the transition probabilities from `counts`."""

    def __init__(self, graph: TransitionGraph, counts: Floats) -> None:
        stage_of = graph.per_state[:, 0]
        self._cell_of, self._next_of = graph.per_outcome.T
        samples = np.bincount(self._cell_of, counts, graph.prices.size).astype(np.float64)
        self.probabilities = (counts / np.maximum(samples[self._cell_of], 1e-300))[:, None]
        self.samples = samples.reshape(graph.prices.shape)
        self._counts, self.is_first = counts, stage_of == 0
        next_stages = stage_of[self._next_of]
        self._stages = [np.flatnonzero(next_stages == s) for s in range(1, stage_of.max() + 1)]

    def induce_backward(
        self,
        stop: Floats,
        immediate: Floats,
        deviations: Floats | None = None,
        flows: Floats | None = None,
    ) -> Floats:
        """Return the cost of each action and the best continuation, from its `immediate` cost.

        `deviations` is what each action costs beyond its state's mean after each outcome that
        leads to a state. With `flows`, which weights them, the outcomes of a state share a choice.
        """
        run, state_count = immediate.copy(), len(stop)
        continuing = np.zeros(run.shape)
        for outcomes in reversed(self._stages):
            states, cells = self._next_of[outcomes], self._cell_of[outcomes]
            if deviations is None:
                gain = np.maximum(stop - run.min(axis=1), 0.0)[states]
            else:
                rows = deviations[outcomes, :, None]
                # An action's own loss is paid only by the rounds that stop after it.
                deviation = rows[:, 1:] * (1 - continuing[states]) - rows[:, :1]
                outcome_costs = run[states] + deviation
                flow = self._counts[outcomes, None] + 1e-9 if flows is None else flows[outcomes]
                mix = (flow / sum_rows(states, flow, state_count)[states])[:, None]
                weighted = (mix * deviation).reshape(len(states), -1)
                run += sum_rows(states, weighted, state_count).reshape(run.shape)
                if flows is None:
                    choices = _choose_actions(stop[states], outcome_costs)
                else:
                    choices = _choose_actions(stop, run)[states]
                costs = np.take_along_axis(outcome_costs, choices[:, None], axis=1)[:, 0]
                gain = np.where(choices < 0, 0.0, stop[states] - costs)
                flow = self.probabilities[outcomes] * (choices >= 0)
                continuing = sum_rows(cells, flow, self.samples.size).reshape(run.shape)
            expected_gain = self.probabilities[outcomes] * gain
            run -= sum_rows(cells, expected_gain, self.samples.size).reshape(run.shape)
        return run

    def propagate_forward(self, chosen: NDArray[Any]) -> tuple[Floats, Floats]:
        """Return the reach of each state and outcome, if actions have the weights `chosen`."""
        starts = self.is_first * (self.samples.sum(axis=1) + 1e-9)
        reach = np.repeat(starts[:, None] / starts.sum(), DRAW_COUNT, axis=1)
        flows = np.zeros((len(self._cell_of), DRAW_COUNT))
        for outcomes in self._stages:
            cell_flows = (reach[:, None] * chosen).reshape(-1, DRAW_COUNT)[self._cell_of[outcomes]]
            flows[outcomes] = flow = self.probabilities[outcomes] * cell_flows
            reach += sum_rows(self._next_of[outcomes], flow, len(reach))
        return reach, flows
