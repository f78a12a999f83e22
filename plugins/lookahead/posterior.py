"""Posterior draws of the mean losses on which `lookahead` plans. Draw 0 is the posterior mean."""

from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from armful import Floats, Ints
from armful.plugins.lookahead.model import OutcomeCounts

DRAW_COUNT = 16

# The samples of the other states in a state's group count as at most this many.
_MAX_GROUP_SAMPLES = 16.0
# A state's mean is a prior of this many samples for the mean after an outcome that leads to it.
_STATE_PRIOR_SAMPLES = 16.0


def draw_losses(
    data: OutcomeCounts, weights: Floats, probabilities: Floats, rng: Generator
) -> Floats:
    """Draw [state, choice, draw]: the mean loss of stopping (choice 0), and of each action."""
    graph, cell_count = data.graph, data.graph.prices.size
    (state_count, action_count), group_of = graph.prices.shape, graph.per_state[:, 1]
    cell_of, next_of = graph.per_outcome.T
    outcomes = np.column_stack([data.counts * weights, data.losses * weights])
    # Every round that passes through a state is also a sample of stopping there.
    stopping = sum_rows(next_of, outcomes, state_count)
    running = sum_rows(cell_of, outcomes, cell_count).reshape(state_count, -1)
    own = np.hstack([stopping, running])
    group = (sum_rows(group_of, own, state_count)[group_of] - own).reshape(state_count, -1, 2)
    overall = own[1:].sum(axis=0).reshape(-1, 2) + np.array([1.0, 0.5])
    totals = own.reshape(group.shape)
    totals = totals + group * _MAX_GROUP_SAMPLES / (group[:, :, :1] + _MAX_GROUP_SAMPLES)
    # The prior has two samples: a loss of 0.5, and the action's mean over all states.
    totals += overall / overall[:, :1] + np.array([1.0, 0.5])
    mean = totals[:, :, 1] / totals[:, :, 0]
    variance = mean * (1 - mean) / totals[:, :, 0]
    variance[0] = 0.0

    # An action's loss and the losses of stopping after it come from the same rounds, so their
    # errors are correlated. Independent draws would show spurious gains from continuing.
    shared = np.bincount(cell_of, probabilities[:, 0] ** 2 * variance[next_of, 0], cell_count)
    variance[:, 1:] = np.maximum(variance[:, 1:] - shared.reshape(state_count, -1), 0.0)
    errors = rng.standard_normal((*variance.shape, DRAW_COUNT)) * np.sqrt(variance)[:, :, None]
    errors[:, :, 0] = 0.0
    inherited = sum_rows(cell_of, probabilities * errors[next_of, 0], cell_count)
    errors[:, 1:] += inherited.reshape(state_count, action_count, -1)
    drawn: Floats = np.clip(mean[:, :, None] + errors, 0.0, 1.0)
    return drawn


def estimate_deviations(data: OutcomeCounts, weights: Floats, means: Floats) -> Floats:
    """Return [outcome, choice]: the mean loss after each outcome less its state's in `means`."""
    assert data.follow_ups is not None
    stopping = np.column_stack([data.counts, data.losses])[:, None]
    sums = np.hstack([stopping, data.follow_ups]) * weights[:, None, None]
    counts, totals, prior = sums[:, :, 0], sums[:, :, 1], means[data.graph.per_outcome[:, 1]]
    deviations: Floats = (totals - counts * prior) / (counts + _STATE_PRIOR_SAMPLES)
    return deviations


def sum_rows(groups: Ints, rows: NDArray[Any], group_count: int) -> NDArray[Any]:
    """Return the sum of `rows` for each of `group_count` groups. `groups` has each row's group."""
    width = rows.shape[1]
    indices = groups[:, None] * width + np.arange(width)
    sums = np.bincount(indices.ravel(), rows.ravel(), group_count * width)
    return sums.reshape(group_count, width)
