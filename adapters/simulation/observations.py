"""Selecting rows of an observation, and converting it for a closed lease, for either kind."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from armful.engine.core.arm_change import ArmChange
from armful.engine.core.arrays import Ints
from armful.engine.hosting.decision import Decision, Observation, ServeRule
from armful.engine.staged.observation import StagedObservation, renumber_feedbacks
from armful.engine.staged.plan import Plan
from armful.engine.staged.problem import StagedProblem

AnyObservation = Observation | StagedObservation


def select_rows(observation: AnyObservation, rows: Ints, final: bool) -> Any:
    """Return the labels at the ascending indices `rows` of `observation`.

    The arrays are copies, since the base of a view would expose labels that are not yet due.
    """
    offsets, losses = observation.offsets.take(rows), observation.losses.take(rows, axis=0)
    if isinstance(observation, StagedObservation):
        feedbacks, names = renumber_feedbacks(
            observation.feedbacks[rows], observation.feedback_names
        )
        return replace(
            observation,
            offsets=offsets,
            actions=observation.actions[rows],
            feedbacks=feedbacks,
            losses=losses,
            feedback_names=names,
            final=final,
        )
    feedback_offsets, feedback = observation.feedback_offsets, observation.feedback
    feedback_contexts = observation.feedback_contexts
    if len(feedback):
        is_selected = offsets.searchsorted(feedback_offsets, "right") > offsets.searchsorted(
            feedback_offsets
        )
        feedback_offsets, feedback = feedback_offsets[is_selected], feedback[is_selected]
        feedback_contexts = feedback_contexts[is_selected]
    return Observation(
        observation.decision,
        observation.start,
        offsets,
        losses,
        feedback_offsets,
        feedback,
        final,
        observation.context_names,
        observation.contexts.take(rows),
        feedback_contexts,
        observation.served.take(rows),
    )


def convert_to_closed_lease(
    observation: AnyObservation, change: ArmChange | None, problem: Any = None
) -> Any:
    """Return `observation` as the live engine delivers it once its lease is closed.

    The decision keeps only its arms and steps. `change` re-indexes the arms and drops the removed
    ones; the result is None if none is left. A staged observation needs the new `problem` too.
    """
    if isinstance(observation, StagedObservation):
        observation = replace(observation, decision=Plan((), observation.decision.steps))
        if change is None or problem is None:
            return observation
        return _reindex_rounds(observation, change, problem)
    arms = list(observation.decision.arms)
    if change is not None:
        indices = list(map(change.renumber, arms))
        arms = [index for index in indices if index is not None]
        if not arms:
            return None
        is_kept = np.array([index is not None for index in indices])
        new_slots = np.where(is_kept, is_kept.cumsum() - 1, -1)
        observation = replace(
            observation,
            losses=observation.losses[:, is_kept],
            served=np.where(observation.served < 0, -1, new_slots[observation.served]),
            feedback_offsets=np.empty(0, np.int64),
            feedback=np.empty((0, len(change.previous))),
            feedback_contexts=np.empty(0, np.int64),
        )
    rule = ServeRule(scores=(0.0,) * len(arms))
    return replace(observation, decision=Decision(tuple(arms), observation.decision.steps, rule))


def _reindex_rounds(
    observation: StagedObservation, change: ArmChange, problem: StagedProblem
) -> StagedObservation | None:
    """Return the rounds that `problem` allows, or None if the bins of their feedbacks changed."""
    names = observation.action_names
    for name, previous in zip(problem.actions, change.previous, strict=True):
        if previous is None and name in names:
            return None
    paths = [tuple(names[a] for a in row if a >= 0) for row in observation.actions.tolist()]
    is_allowed = [path[-1] in problem.offers(path[:-1]) for path in paths]
    kept: StagedObservation = select_rows(observation, np.flatnonzero(is_allowed), True)
    # The extra last entry maps -1, which marks a stage that did not run, to itself.
    indices = [problem.actions.index(name) if name in problem.actions else -1 for name in names]
    actions = np.array([*indices, -1])[kept.actions]
    padding = [(0, 0), (0, problem.stages)]
    return replace(
        kept,
        actions=np.pad(actions, padding, constant_values=-1)[:, : problem.stages],
        feedbacks=np.pad(kept.feedbacks, padding, constant_values=-1)[:, : problem.stages + 1],
        losses=np.pad(kept.losses, padding, constant_values=np.nan)[:, : problem.stages],
        action_names=problem.actions,
    )
