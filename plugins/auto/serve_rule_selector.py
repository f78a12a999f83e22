"""The choice of a serve rule, by replaying every candidate on the losses of each lease."""

from math import exp, inf, isnan, sqrt

import numpy as np

from armful.engine.core.arrays import Floats, Ints
from armful.plugins.auto import layout as at
from armful.plugins.auto.compilation import entry_point, kernel
from armful.plugins.auto.loss_moments import get_label_density, get_loss_scale

# Memories of 1, 2, 5, 20 and 100 labels, and of the whole lease. These rules serve the lowest
# score, which an adversary can exploit. The last rule is Hedge, which it cannot.
DECAYS = (0.0, 0.5, 0.8, 0.95, 0.99, 1.0, 1.0)
HEDGE = len(DECAYS) - 1
# The rule to use without evidence: slow to follow noise, and fast to drop an arm that fails.
INITIAL_RULE = 4
MAX_MEMORY = 1000.0
# Rules and partners are evaluated on about this many recent labels.
WINDOW_LABEL_COUNT = 5000.0
MAX_FLEET_LABEL_COUNT = 3000.0
# A partner's saving is noisy and depends on the leader, so it is shrunk and then discounted.
PARTNER_PRIOR_COUNT = 500.0
PARTNER_DISCOUNT = 0.4


@kernel
def get_rate_and_memory(rule: int, step: float, loss_unit: float) -> tuple[float, float]:
    """Return a rule's rate, and the number of labels that its initial scores stand for."""
    if rule == HEDGE:
        return 1 / (loss_unit * sqrt(step + 1)), 10.0 * (step + 1)
    return inf, 1 / (1 - DECAYS[rule] + 1 / MAX_MEMORY)


@kernel
def select_rule(device: Floats, shared_device: Floats, summary: Floats) -> int:
    """Return the rule with the least loss, or Hedge if the others have lost too much to it."""
    unit = device[at.LOSS_UNIT]
    if device[at.HEDGE_REGRET] > unit * (20 + sqrt(summary[at.STEP])):
        return HEDGE
    fleet_weight = summary[at.FLEET_WEIGHT] * get_loss_scale(device) * MAX_FLEET_LABEL_COUNT
    fleet_weight /= MAX_FLEET_LABEL_COUNT + shared_device[at.SHARED_RULE_COUNT]
    prior_loss = unit * exp(-device[at.TOTAL_LABEL_COUNT] / WINDOW_LABEL_COUNT)
    best_rule, best_loss = 0, inf
    for rule in range(at.RULE_COUNT):
        loss = device[at.RULE_LOSSES + rule] + prior_loss * abs(rule - INITIAL_RULE)
        loss += fleet_weight * shared_device[at.SHARED_RULE_LOSSES + rule]
        if loss < best_loss - 1e-9 * unit:
            best_rule, best_loss = rule, loss
    return best_rule


@kernel
def estimate_partner_savings(arms: Floats, max_saving: float, savings: Floats) -> None:
    """Set `savings` to the loss per step that each arm is expected to save beside a leader."""
    total_saving, total_count = 0.0, 1.0
    for arm in range(len(arms)):
        total_saving += arms[arm, at.PARTNER_SAVING]
        total_count += arms[arm, at.PARTNER_COUNT]
    for arm in range(len(arms)):
        saving = arms[arm, at.PARTNER_SAVING] + PARTNER_PRIOR_COUNT * total_saving / total_count
        saving /= arms[arm, at.PARTNER_COUNT] + PARTNER_PRIOR_COUNT
        savings[arm] = min(max_saving, PARTNER_DISCOUNT * max(0.0, saving))


@entry_point("f8[::1], f8[:, ::1], i8[::1], f8[:, ::1], i8[::1], i8[::1], f8[:, ::1], i8, i8, f8")
def evaluate_rules(
    device: Floats,
    arms: Floats,
    hosted_arms: Ints,
    losses: Floats,
    offsets: Ints,
    score_rows: Ints,
    issued_scores: Floats,
    issued_rule: int,
    start: int,
    label_lag: float,
) -> None:
    """Add each rule's loss on one lease, and each partner's saving under `issued_rule`.

    `issued_scores` has a row for each of the lease's serve rules, which `score_rows` indexes for
    each row of `losses`. An arm in shadow is evaluated as if it could serve.
    """
    row_count, slot_count = losses.shape
    delay = label_lag - int(1 / get_label_density(device) - 0.5)
    if offsets[row_count - 1] - offsets[0] <= delay:
        return
    for row in range(row_count):
        for slot in range(slot_count):
            if isnan(losses[row, slot]):
                return
    window_decay = exp(-row_count / WINDOW_LABEL_COUNT)
    device[at.RULE_LABEL_COUNT] = window_decay * device[at.RULE_LABEL_COUNT] + row_count
    for arm in range(len(arms)):
        arms[arm, at.PARTNER_SAVING] *= window_decay
        arms[arm, at.PARTNER_COUNT] *= window_decay
    unit, scores = device[at.LOSS_UNIT], np.empty(issued_scores.shape)
    issued_memory = get_rate_and_memory(issued_rule, float(start), unit)[1]
    shadow_gap = 0.1 * get_loss_scale(device)
    for rule in range(at.RULE_COUNT):
        rate, memory = get_rate_and_memory(rule, float(start), unit)
        for index in range(len(scores)):
            for slot in range(slot_count):
                gap = issued_scores[index, slot] / issued_memory
                scores[index, slot] = memory * (gap if gap < inf else shadow_gap)
        decay, total_loss, revealed = DECAYS[rule], 0.0, 0
        for row in range(row_count):
            while offsets[revealed] + max(0.0, delay) < offsets[row]:
                index = score_rows[revealed]
                for slot in range(slot_count):
                    scores[index, slot] = decay * scores[index, slot] + losses[revealed, slot]
                revealed += 1
            index = score_rows[row]
            first, second = (1, 0) if scores[index, 1] < scores[index, 0] else (0, 1)
            for slot in range(2, slot_count):
                if scores[index, slot] < scores[index, first]:
                    first, second = slot, first
                elif scores[index, slot] < scores[index, second]:
                    second = slot
            loss, total_weight = losses[row, first], 1.0
            # What a context's own leader saves is in the posterior already.
            if rule == issued_rule and first > 0 and issued_scores[index, first] > 0:
                arms[hosted_arms[first], at.PARTNER_SAVING] += losses[row, second] - loss
            for slot in range(slot_count if rate < inf else 0):
                if slot != first:
                    weight = exp(rate * (scores[index, first] - scores[index, slot]))
                    loss += weight * losses[row, slot]
                    total_weight += weight
            total_loss += loss / total_weight
        field = at.RULE_LOSSES + rule
        device[field] = window_decay * device[field] + total_loss
        device[at.HEDGE_REGRET] += total_loss * (int(rule == issued_rule) - int(rule == HEDGE))
    for slot in range(1, slot_count):
        arms[hosted_arms[slot], at.PARTNER_COUNT] += row_count
