"""The migration of state version 1, which had no fleet statistics and no contexts."""

from typing import Any

import numpy as np

from armful.plugins.auto import layout as at
from armful.plugins.auto.baseline_test import BaselineTest
from armful.plugins.auto.contribution import MIN_LABEL_COUNT
from armful.plugins.auto.device_state import DeviceState
from armful.plugins.auto.kalman_filter import PRIOR_VARIANCE
from armful.plugins.auto.loss_moments import get_loss_scale, get_noise_variance


def migrate_version_1(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the current attributes for those of version 1. Its filters carry over unchanged."""
    belief, moments = attributes["belief"], attributes["scale"]
    serving, guard = attributes["serving"], attributes["guard"]
    state = DeviceState.create(len(belief.scored), attributes["rng"])
    state.filters = np.array(belief.parts)
    device, arms = state.device, state.arms

    # Version 1 assumed a loss unit of 1, and its moments include their prior.
    device[at.LOSS_UNIT] = 1.0
    if belief.scored.any():
        device[at.MAX_LOSS], device[at.PRIOR_COUNT] = 1.0, 1e-3
        device[at.LOSS_COUNT], device[at.LOSS_SUM] = moments.steps, moments.steps * moments.mean
        device[at.LOSS_SQUARES] = moments.steps * (moments.variance + moments.mean**2)
        device[at.TOTAL_LABEL_COUNT] = attributes["labels"]
    device[at.LATEST_MEAN] = moments.latest_mean
    device[at.PAIRED_COUNT], device[at.PAIRED_SQUARES] = (
        moments.paired_steps,
        moments.paired_squares,
    )
    device[at.DENSITY_LABEL_COUNT] = attributes["labels"]
    device[at.DENSITY_STEP_COUNT] = attributes["labelled_span"]
    device[at.LABELLED_UNTIL] = attributes["known_until"]
    device[at.HEDGE_REGRET] = serving.excess
    device[at.RULE_LOSSES : at.RULE_LOSSES + at.RULE_COUNT] = serving.rule_losses
    device[at.RULE_LABEL_COUNT] = serving.partners[:, 1].sum()
    device[at.FILTER_LOG_WEIGHTS :] = belief.evidence

    arms[:, at.SWITCH_COST], arms[:, at.IS_INITIALIZED] = attributes["costs"], belief.scored
    arms[:, [at.PARTNER_SAVING, at.PARTNER_COUNT]] = serving.partners
    arms[:, at.HOSTED_FROM] = arms[:, at.HOSTED_UNTIL] = np.maximum(attributes["last_hosted"], 0)
    # The first filter has no drift, so without its prior it is the long-run estimate.
    levels, variances = belief.parts[0, :-1, at.LEVEL], belief.parts[0, :-1, at.LEVEL_VARIANCE]
    label_counts = belief.scored * np.maximum(0.0, 1 / variances - 1 / PRIOR_VARIANCE)
    arms[:, at.LABEL_COUNT] = np.where(
        label_counts > 0, np.maximum(label_counts, MIN_LABEL_COUNT), 0
    )
    shared_level = belief.parts[0, at.SHARED, at.LEVEL]
    relative_noise = get_noise_variance(device) / get_loss_scale(device) ** 2
    state.estimates[:, :-1, at.MEAN] = levels + shared_level
    state.estimates[:, :-1, at.PRECISION] = label_counts / relative_noise
    state.contexts[0] = device[at.LOSS_COUNT], device[at.LOSS_SUM]

    baseline_test = BaselineTest(
        np.array(guard.record),
        leader=guard.leader,
        change_count=guard.changes,
        next_test_step=guard.next_trial,
        held_arm=guard.held,
        held_from=int(attributes["last_hosted"][guard.held]),
        held_until=guard.held_until,
        held_loss=guard.held_loss,
        held_steps=guard.held_steps,
        following_cost=guard.followed_cost,
        following_steps=guard.followed_steps,
    )
    return {
        "rng": attributes["rng"],
        "state": state,
        "baseline_test": baseline_test,
        "group": "",
        "has_new_labels": attributes["heard"],
        "label_lag": float(attributes["delay"]),
        "explanation": None,
    }
