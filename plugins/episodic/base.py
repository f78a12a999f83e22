"""The base of ROW, ROCF and Exp3: exponential weights that are updated once per episode.

The paper assumes a known horizon, immediate labels and episodes of any length. This module adds
the doubling trick, waits for late labels, and splits long episodes into leases.
"""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from armful import MAX_LEASE, ArmChange, Decision, Floats, Now, Observation, Policy, stored_as
from armful.plugins.episodic.importance_sampling import reindex_losses

Rate = Annotated[float, Meta(ge=1e-15, le=1e6)]
StepCount = Annotated[int, Meta(ge=1, le=2**62)]

_RENAMED_IN_VERSION_2 = {
    "elapsed": "episode_offset",
    "interrupted": "last_interrupted_episode",
    "tallies": "pending_estimates",
    "tuning": "schedule",
}


@stored_as("armful.plugins.episodic:Tuning")
class EpisodeSchedule(Struct, frozen=True):
    """An episode has `parts` sub-episodes of `part_steps` steps, each with its own arms."""

    rate: float
    """The learning rate across episodes."""
    part_steps: int
    parts: int = 1

    @property
    def step_count(self) -> int:
        return self.parts * self.part_steps

    @property
    def lease_count(self) -> int:
        return self.parts * -(-self.part_steps // MAX_LEASE)


@stored_as("armful.plugins.episodic:Note")
class LeaseNote(Struct, frozen=True):
    """What is needed to weight a lease's losses, however late they arrive."""

    episode: int
    counted_steps: int
    """Losses at this offset or later are ignored."""
    probability: float
    """The divisor of the losses."""


@stored_as("armful.plugins.episodic:EpisodeTally")
class EpisodeEstimate(Struct):
    """The estimated loss of each arm in an episode whose labels are incomplete."""

    losses: Floats
    final_leases: int = 0
    """How many of the episode's leases have had their final observation."""


class EpisodicPolicy(Policy):
    """Subclasses define `compute_schedule`, `begin_episode`, `build_decision`, `add_estimate`."""

    state_version = 2
    allows_holdout = False  # it would change the paper's algorithms

    first_horizon: Annotated[
        StepCount, Meta(description="Without a horizon, the steps before the first restart.")
    ] = 1024

    def compute_schedule(self) -> EpisodeSchedule:
        """Return the parameters for `self.horizon` steps."""
        raise NotImplementedError

    def begin_episode(self, *, is_first: bool) -> None:
        """Make the episode's random draws. `is_first` means that no earlier draw is valid."""
        raise NotImplementedError

    def build_decision(self, part: int, offset: int, steps: int) -> Decision:
        """Return the decision for `steps` steps, from `offset` within the sub-episode `part`."""
        raise NotImplementedError

    def add_estimate(self, observation: Observation, note: LeaseNote, losses: Floats) -> None:
        """Add the estimate from `observation` to its episode's `losses`, in place."""
        raise NotImplementedError

    @classmethod
    def migrate_state(cls, version: int, attributes: dict[str, Any]) -> dict[str, Any]:
        return {_RENAMED_IN_VERSION_2.get(name, name): v for name, v in attributes.items()}

    def start(self) -> None:
        self.episode = 0
        self.episode_offset = 0
        """The steps of this episode that decisions have covered."""
        self.last_interrupted_episode = 0
        """Episodes up to this one update the weights at each observation."""
        self._restart(self.problem.horizon or self.first_horizon)

    def decide(self, now: Now) -> Decision:
        if self.episode_offset == self.schedule.step_count:
            if self.problem.horizon is None and self.steps_left <= 0:
                self._restart(2 * self.horizon)
            self.episode += 1
            self.episode_offset = 0
            self.begin_episode(is_first=self.episode == self.first_episode)
        part, offset = divmod(self.episode_offset, self.schedule.part_steps)
        steps = min(self.schedule.part_steps - offset, MAX_LEASE)
        self.episode_offset += steps
        self.steps_left -= steps
        return self.build_decision(part, offset, steps)

    def observe(self, observation: Observation) -> None:
        note = observation.decision.note
        if note is None:
            # A pin or a daily limit replaced a lease, so its episode would never be complete.
            if observation.final:
                self.last_interrupted_episode = self.episode
                self._update_weights(*self.pending_estimates)
            return
        if note.episode < self.first_episode:
            return
        estimate = self.pending_estimates.get(note.episode)
        if estimate is None:
            estimate = EpisodeEstimate(np.zeros(len(self.log_weights)))
            self.pending_estimates[note.episode] = estimate
        self.add_estimate(observation, note, estimate.losses)
        estimate.final_leases += observation.final
        is_complete = estimate.final_leases == self.schedule.lease_count
        if is_complete or note.episode <= self.last_interrupted_episode:
            self._update_weights(note.episode)

    def adapt(self, change: ArmChange) -> None:
        self._update_weights(*self.pending_estimates)
        self.log_weights: Floats = -reindex_losses(change, -self.log_weights)
        self.horizon: int = self.problem.horizon or self.horizon
        self._reset_schedule()

    def compute_weights(self) -> Floats:
        """Return weights that are proportional to the arms' probabilities, by (20) and (24)."""
        log_weights = self.log_weights
        weights: Floats = np.exp(log_weights - log_weights.item(log_weights.argmax()))
        return weights

    def _restart(self, horizon: int) -> None:
        self.horizon = self.steps_left = horizon
        self.log_weights = np.zeros(len(self.problem.arms))
        self._reset_schedule()

    def _reset_schedule(self) -> None:
        self.schedule = self.compute_schedule()
        self.episode_offset = self.schedule.step_count
        self.first_episode: int = self.episode + 1
        self.pending_estimates: dict[int, EpisodeEstimate] = {}

    def _update_weights(self, *episodes: int) -> None:
        """(19) and (29), on the weights' logarithms, which cannot overflow."""
        for episode in episodes:
            self.log_weights -= self.schedule.rate * self.pending_estimates.pop(episode).losses
