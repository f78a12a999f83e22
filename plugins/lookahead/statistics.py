"""The discounted outcome statistics of `lookahead`, with drift detection."""

from math import log

import numpy as np
from msgspec import Struct, field

from armful import Floats, Ints, StagedObservation, stored_as

LONGEST_WINDOW_ROUNDS = 100_000.0

# Time constants in rounds. Plans use the longest window, and the others detect drift.
_WINDOWS = np.array([[200.0], [1000.0], [5000.0], [LONGEST_WINDOW_ROUNDS]])
# A shorter window replaces the longer ones once its log-likelihood is higher by this much.
_CUSUM_THRESHOLD = log(1e5)
# A short window's prediction has the longest window's as a prior of this many samples.
_PRIOR_SAMPLE_COUNT = 10.0


@stored_as("armful.plugins.lookahead_memory:Memory")
class DiscountedStatistics(Struct):
    """Discounted counts and total losses, with a row per window and a column per outcome."""

    moments: Floats
    """For each action, the sums of its losses to the powers 0, 1 and 2."""
    counts: Floats = field(default_factory=lambda: np.zeros((len(_WINDOWS), 0)))
    losses: Floats = field(default_factory=lambda: np.zeros((len(_WINDOWS), 0)))
    evidence: Floats = field(default_factory=lambda: np.zeros(len(_WINDOWS)))
    """For each window, a CUSUM of its log-likelihood less that of the longest."""

    def compute_sample_weights(self, cells: Ints) -> Floats:
        """Return how many Bernoulli samples are as informative as one loss in each of `cells`."""
        count, total, squares = self.moments.T
        explained = total**2 / np.maximum(count, 1e-9)
        by_action: Floats = (total - explained + 1) / (squares - explained + 1)
        return by_action[cells % len(by_action)]

    def update(
        self,
        observation: StagedObservation,
        outcomes: Ints,
        counts: Floats,
        losses: Floats,
        cells: Ints,
    ) -> int | None:
        """Add the `counts` and `losses` of `outcomes`. `cells` has the cell of every outcome.

        On drift, discard the older rounds and return the length of the retained window in rounds.
        """
        if new_count := len(cells) - self.counts.shape[1]:
            self.counts = np.hstack([self.counts, np.zeros((len(_WINDOWS), new_count))])
            self.losses = np.hstack([self.losses, np.zeros((len(_WINDOWS), new_count))])
        discount, has_run = np.exp(-len(observation.offsets) / _WINDOWS), observation.actions >= 0
        actions, action_losses = observation.actions[has_run], observation.losses[has_run]
        self.moments *= discount[-1]
        for power, values in enumerate((None, action_losses, action_losses**2)):
            self.moments[:, power] += np.bincount(actions, values, len(self.moments))

        fit = self._compute_log_likelihoods(outcomes, counts, losses, cells)
        self.evidence = np.maximum(self.evidence + fit[:-1] - fit[-2:].max(), 0.0)
        self.counts *= discount
        self.losses *= discount
        self.counts[:, outcomes] += counts
        self.losses[:, outcomes] += losses
        if self.evidence[window := int(self.evidence.argmax())] < _CUSUM_THRESHOLD:
            return None
        self.counts[window:], self.losses[window:] = self.counts[window], self.losses[window]
        self.evidence[:] = 0.0
        return int(_WINDOWS[window, 0])

    def _compute_log_likelihoods(
        self, outcomes: Ints, counts: Floats, losses: Floats, cells: Ints
    ) -> Floats:
        """Return the new rounds' log-likelihood under each window, and then under the prior.

        The prior comes from the longest window, so that window counts its data twice. That alone
        can change the likelihood, and is no evidence of drift.
        """
        cell = cells[outcomes]
        weights = self.compute_sample_weights(cell)
        past_counts, past_losses = self.counts[:, outcomes], self.losses[:, outcomes]
        cell_counts = np.array([np.bincount(cells, row)[cell] for row in self.counts], np.float64)
        prior_probability = (past_counts[-1] + 1) / (cell_counts[-1] + np.bincount(cells)[cell])
        prior_mean = (past_losses[-1] + 0.5 / weights) / (past_counts[-1] + 1 / weights)
        probability = _shrink_ratio(past_counts, cell_counts, prior_probability)
        mean = _shrink_ratio(past_losses, past_counts, prior_mean)
        fit: Floats = np.log(probability) @ counts + np.log(mean) @ (weights * losses)
        fit += np.log1p(-mean) @ (weights * (counts - losses))
        return fit


def _shrink_ratio(totals: Floats, counts: Floats, prior: Floats) -> Floats:
    """Return each window's `totals / counts` shrunk towards `prior`, and `prior` as a last row."""
    shrunk = (totals + _PRIOR_SAMPLE_COUNT * prior) / (counts + _PRIOR_SAMPLE_COUNT)
    return np.vstack([shrunk, prior])
