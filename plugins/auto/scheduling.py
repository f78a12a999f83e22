"""Lease lengths, and the exploration that runs on a schedule: trials and audits."""

from math import erfc, exp, inf, log, sqrt

from armful.engine.core.arrays import Floats
from armful.plugins.auto import layout as at
from armful.plugins.auto.compilation import kernel
from armful.plugins.auto.loss_moments import get_label_density, get_mean_loss
from armful.plugins.auto.value_of_information import MIN_EXPLORATION_LABELS

# A device buffers a lease's losses, and cannot follow its fleet until the lease ends.
MAX_LEASE_STEPS = 1000.0
# Leases in a fleet start short, so that first results spread quickly.
FLEET_LEASE_STEPS = 12.0
FLEET_LEASE_PER_STEP = 0.03
# Audits cost about step^(2/3) / AUDIT_INTERVAL in all: the order of the minimax regret.
AUDIT_INTERVAL = 25.0
# An untested arm that cannot be scored in shadow serves at most this fraction of the steps.
CANARY_SHARE = 0.01

# The devices that load a new arm at once: this fraction of the fleet, plus this number.
TRIAL_FRACTION = 0.2
TRIAL_DEVICE_COUNT = 4.0


@kernel
def get_label_lag(device: Floats, summary: Floats) -> float:
    """Return the number of steps since the latest labelled step."""
    return max(0.0, float(summary[at.STEP] - device[at.LABELLED_UNTIL]))


@kernel
def compute_lease_steps(device: Floats, summary: Floats) -> float:
    """Return the length of an ordinary lease. It is random, so that no period in the data fits."""
    step, weight = summary[at.STEP], summary[at.FLEET_WEIGHT]
    density, lag = get_label_density(device), get_label_lag(device, summary)
    # With a second slot, the serve rule reacts to change on the device, so leases can be longer.
    steps = min(2.0, summary[at.SLOT_COUNT]) * sqrt(step)
    steps = min(steps, 2 / sqrt(summary[at.DRIFT_RATE] + 1e-12))
    surge = max(1.0, device[at.LATEST_MEAN] / (2 * get_mean_loss(device)))
    steps = max(MIN_EXPLORATION_LABELS + steps / surge, 3 * lag, MIN_EXPLORATION_LABELS / density)
    fleet_steps = FLEET_LEASE_STEPS + (sqrt(step) + FLEET_LEASE_PER_STEP * step) / surge
    fleet_steps = min(steps, max(fleet_steps, lag / 4, 1 / density))
    steps *= exp(weight * log(fleet_steps / steps))
    return float(int(min(steps, MAX_LEASE_STEPS) * (1 - 0.3 * summary[at.LEASE_DRAW])))


@kernel
def get_exploration_steps(device: Floats) -> float:
    """Return the number of steps that yields MIN_EXPLORATION_LABELS labels."""
    return float(int(min(MAX_LEASE_STEPS, MIN_EXPLORATION_LABELS / get_label_density(device))))


@kernel
def get_canary_steps(device: Floats) -> float:
    """Return the length of a lease that serves an untested arm alone."""
    return max(float(MIN_EXPLORATION_LABELS), float(int(get_exploration_steps(device) / 4)))


@kernel
def find_due_trial(device: Floats, arms: Floats, can_pair: Floats, summary: Floats) -> int:
    """Return a new arm whose trial is due, or -1. Schedule the first trial of each new arm."""
    step, lag = summary[at.STEP], get_label_lag(device, summary)
    due_arm = -1
    for arm in range(len(arms)):
        if not arms[arm, at.IS_NEW]:
            continue
        if arms[arm, at.NEXT_TRIAL_STEP] == at.UNSCHEDULED:
            quantile = erfc(arms[arm, at.PERTURBATION] / sqrt(2)) / 2
            peer_count = summary[at.FLEET_WEIGHT] * summary[at.OTHER_DEVICE_COUNT]
            fraction = TRIAL_FRACTION + TRIAL_DEVICE_COUNT / (1 + peer_count)
            if can_pair[arm]:
                wait = int(quantile / fraction) * (lag + 2 * get_exploration_steps(device))
            else:
                # Spreading the starts bounds the share of the fleet's requests in every period.
                period = get_canary_steps(device) / CANARY_SHARE
                wait = quantile * min(period, 2 * lag + period * (1 - get_label_density(device)))
            arms[arm, at.NEXT_TRIAL_STEP] = step + wait
        is_affordable = arms[arm, at.SWITCH_COST] < (step + 10_000) * get_mean_loss(device)
        due_step = arms[arm, at.NEXT_TRIAL_STEP]
        is_earliest = due_arm < 0 or due_step < arms[due_arm, at.NEXT_TRIAL_STEP]
        if is_affordable and is_earliest and due_step <= step:
            due_arm = arm
    return due_arm


@kernel
def find_due_audit(
    device: Floats, arms: Floats, can_pair: Floats, leader: int, posterior: Floats, summary: Floats
) -> int:
    """Return an arm that has not been hosted for too long, or -1. Costlier audits wait longer."""
    step, unit = summary[at.STEP], device[at.LOSS_UNIT]
    interval = AUDIT_INTERVAL * len(arms) * exp(log(step + 1) / 3)
    due_arm, due_step = -1, step if step > interval else -inf
    for arm in range(len(arms)):
        cost = arms[arm, at.SWITCH_COST] + arms[leader, at.SWITCH_COST] + unit
        if not can_pair[arm]:
            gap = posterior[at.LOSS_MEAN, arm] - posterior[at.LOSS_MEAN, leader]
            cost += get_exploration_steps(device) * max(0.0, gap)
        arm_step = arms[arm, at.HOSTED_UNTIL] + interval * cost / unit
        arm_step += 1e-3 * arms[arm, at.PERTURBATION]
        if arm_step < due_step and arm != leader and not arms[arm, at.IS_NEW]:
            due_arm, due_step = arm, arm_step
    return due_arm
