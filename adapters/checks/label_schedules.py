"""Replay's label schedules, extended with variations that only a live engine produces."""

from sys import maxsize
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from armful.adapters.checks.case import Case
from armful.adapters.simulation.label_schedule import DelayedLabels, IrregularLabels, LabelSchedule
from armful.engine.hosting.decision import Observation

_SUBSTITUTION_PROBABILITY = 0.1


def create_label_schedule(case: Case, rng: Generator) -> LabelSchedule:
    """Return the schedule that `case` specifies, drawing from `rng`."""
    if not case.has_labels:
        return DelayedLabels(maxsize)
    if case.irregular_labels:
        return _SubstitutedArmLabels(rng)
    if len(case.contexts) > 1:
        return _RotatedContextLabels(case.label_delay, rng)
    return DelayedLabels(case.label_delay)


class _SubstitutedArmLabels(IrregularLabels):
    """Some steps are served by another hosted arm, as while a model loads.

    Any arm but the serving one may be unscored, so this gives the best arm a NaN too.
    """

    def add_lease(self, observation: Any, step_count: int) -> None:
        if isinstance(observation, Observation):
            row_count, slot_count = observation.losses.shape
            is_substituted = self._rng.random(row_count) < _SUBSTITUTION_PROBABILITY
            served = (observation.served + is_substituted) % slot_count
            observation = replace(observation, served=served)
        super().add_lease(observation, step_count)


class _RotatedContextLabels(DelayedLabels):
    """Rotates each observation's context indices, which are not stable on a live engine."""

    def __init__(self, delay: int, rng: Generator) -> None:
        super().__init__(delay)
        self._rng = rng

    def add_lease(self, observation: Any, step_count: int) -> None:
        names = observation.context_names
        shift = self._rng.integers(1, len(names) - 1)
        order = np.array([0, *np.roll(np.arange(1, len(names)), shift)])
        new_indices = order.argsort()
        rotated = replace(
            observation,
            context_names=tuple(names[index] for index in order),
            contexts=new_indices[observation.contexts],
            feedback_contexts=new_indices[observation.feedback_contexts],
        )
        super().add_lease(rotated, step_count)
