"""The value of exploring an arm: in a spare slot, by full feedback, or by serving it in a probe.

An arm's information value is the loss that exact knowledge of its difference from the leader would
save over the horizon. An action earns the fraction of that variance which it removes.

A lone device must find every arm by itself, and plans over a long horizon. A device in a fleet
waits for the others' labels, so it plans over a short one. FLEET_WEIGHT interpolates the two.
"""

from math import erfc, exp, log, pi, sqrt

from armful.engine.core.arrays import Floats
from armful.plugins.auto import layout as at
from armful.plugins.auto.compilation import kernel
from armful.plugins.auto.layout import INFORMATION_VALUE, LOSS_VARIANCE
from armful.plugins.auto.loss_moments import get_label_density, get_mean_loss, get_noise_variance
from armful.plugins.auto.serve_rule_selector import estimate_partner_savings

# The arms' values overlap, because only one can lead and later exploration could earn most of the
# same saving. Full feedback earns all of them at once, so they overlap more.
LONE_DISCOUNT = 0.25
FLEET_DISCOUNT = 0.5
FEEDBACK_DISCOUNT = 0.3
# A download must repay its cost within a period of `steps + steps per step * the device's age`.
LONE_PAYBACK_STEPS = 400.0
LONE_PAYBACK_PER_STEP = 0.1
SLOT_PAYBACK_STEPS = 140.0
SLOT_PAYBACK_PER_STEP = 0.25
LEADER_PAYBACK_STEPS = 1000.0
LEADER_PAYBACK_PER_STEP = 0.5
# While an estimate still diffuses, waiting has an option value. The optimal hysteresis is then
# proportional to the cube root of the switch cost times the variance gained in one step.
SLOT_HYSTERESIS = 0.42
LEADER_HYSTERESIS = 1.2
SINGLE_SLOT_HYSTERESIS = 0.3

# What a device learns about the fleet's mean benefits the other devices too.
FLEET_VARIANCE_BONUS = 4.0


# The part of the other devices' benefit that a device counts when it explores for them.
EXPLORER_BENEFIT = 0.5

# Each device shifts the fleet's means by a fixed draw, so that devices explore different arms.
PERTURBATION_SCALE = 0.3
# The fewest labels that show whether an arm is far behind.
MIN_EXPLORATION_LABELS = 16


@kernel
def compute_prices(
    device: Floats, arms: Floats, is_hosted: Floats, posterior: Floats, summary: Floats
) -> None:
    """Set each arm's PRICE, SLOT_PRICE and SAVING_RATE."""
    step, weight = summary[at.STEP], summary[at.FLEET_WEIGHT]
    lone_payback = LONE_PAYBACK_STEPS + LONE_PAYBACK_PER_STEP * step
    leader_payback = _interpolate(
        lone_payback, LEADER_PAYBACK_STEPS + LEADER_PAYBACK_PER_STEP * step, weight
    )
    slot_payback = _interpolate(
        lone_payback, SLOT_PAYBACK_STEPS + SLOT_PAYBACK_PER_STEP * step, weight
    )
    estimate_partner_savings(arms, _get_max_saving(device), posterior[at.SAVING_RATE])
    strength = weight * (step > 0)
    for arm in range(len(arms)):
        cost = (1 - is_hosted[arm]) * arms[arm, at.SWITCH_COST]
        hysteresis = 0.0
        if cost > 0 and strength > 0:
            diffusion = posterior[LOSS_VARIANCE, arm] / (step + 10)
            hysteresis = strength * exp(log(cost * diffusion) / 3)
        draw = arms[arm, at.PERTURBATION]
        tie_breaker = 1e-10 * (5 + draw) * summary[at.LOSS_SCALE]
        posterior[at.SLOT_PRICE, arm] = cost / slot_payback + SLOT_HYSTERESIS * hysteresis
        posterior[at.SLOT_PRICE, arm] += tie_breaker - 1e-9 * summary[at.LOSS_SCALE]
        price = cost / leader_payback + tie_breaker
        if summary[at.SLOT_COUNT] > 1:
            price += LEADER_HYSTERESIS * hysteresis
        else:
            # If all devices served one arm, a change in its loss would have no comparison.
            price += SINGLE_SLOT_HYSTERESIS * hysteresis
            if summary[at.DEFAULT_ARM] < 0:
                price += PERTURBATION_SCALE * draw * sqrt(posterior[at.FLEET_VARIANCE, arm])
        posterior[at.PRICE, arm] = price


@kernel
def compute_information_values(
    device: Floats, arms: Floats, leader: int, posterior: Floats, summary: Floats
) -> None:
    """Set each arm's INFORMATION_RATE, and INFORMATION_VALUE to its horizon in steps."""
    step, weight = summary[at.STEP], summary[at.FLEET_WEIGHT]
    noise, density = get_noise_variance(device), get_label_density(device)
    lone_payback = LONE_PAYBACK_STEPS + LONE_PAYBACK_PER_STEP * step
    fleet_steps = FLEET_DISCOUNT * (SLOT_PAYBACK_STEPS + SLOT_PAYBACK_PER_STEP * step)
    slot_noise = 2 * noise * exp(-summary[at.NOISE_EXPONENT] * log(lone_payback * density))
    # Until the first label arrives, nothing distinguishes the arms that are not hosted yet.
    has_evidence = step == 0 or device[at.TOTAL_LABEL_COUNT] > 0
    for arm in range(len(arms)):
        has_evidence = has_evidence or posterior[at.EVIDENCE_COUNT, arm] > 0
    for arm in range(len(arms) if has_evidence else 0):
        variance = posterior[LOSS_VARIANCE, arm] + posterior[LOSS_VARIANCE, leader]
        steps = (posterior[at.PERSISTENCE, arm] + posterior[at.PERSISTENCE, leader]) / variance
        steps *= LONE_DISCOUNT
        rate = steps / lone_payback * variance / (variance + slot_noise)
        # Labels that are still in transit will remove part of the variance at no cost.
        pending_from = max(arms[arm, at.HOSTED_FROM], device[at.LABELLED_UNTIL])
        pending_count = density * max(0.0, min(step, arms[arm, at.HOSTED_UNTIL]) - pending_from)
        remaining = 1 / (1 + pending_count * posterior[LOSS_VARIANCE, arm] / noise)
        posterior[at.INFORMATION_RATE, arm] = remaining * _interpolate(rate, FLEET_DISCOUNT, weight)
        posterior[INFORMATION_VALUE, arm] = remaining * _interpolate(steps, fleet_steps, weight)


@kernel
def get_fleet_multiplier(summary: Floats) -> float:
    """Return the number of devices on whose behalf this one explores in this lease.

    A probe can be worth its cost to the fleet and not to any one device. So in each round of
    leases, about one device, drawn at random, counts the whole fleet's benefit.
    """
    device_count = 1 + summary[at.FLEET_WEIGHT] * summary[at.OTHER_DEVICE_COUNT]
    if summary[at.LEASE_DRAW] * device_count < 1:
        return 1 + EXPLORER_BENEFIT * float(device_count - 1)
    return 1.0


@kernel
def compute_improvement(
    device: Floats, arms: Floats, posterior: Floats, arm: int, gap: float, variance: float
) -> float:
    """Return the loss per step that knowing a difference with this `gap` and `variance` saves."""
    fleet_variance = posterior[at.FLEET_VARIANCE, arm]
    deviation = sqrt(variance + FLEET_VARIANCE_BONUS * fleet_variance)
    gap = abs(gap) + PERTURBATION_SCALE * arms[arm, at.PERTURBATION] * sqrt(fleet_variance)
    if gap > 6 * deviation:
        return 0.0
    limit = gap + _get_max_saving(device)
    return deviation * (_get_mean_excess(gap / deviation) - _get_mean_excess(limit / deviation))


@kernel
def compute_feedback_value(
    noise: float, leader: int, is_hosted: Floats, posterior: Floats
) -> float:
    """Return the value of one full feedback, which adds nothing about the hosted arms."""
    value = 0.0
    for arm in range(len(is_hosted)):
        variance = posterior[LOSS_VARIANCE, arm] + posterior[LOSS_VARIANCE, leader]
        fraction = variance / (variance + 2 * noise)
        value += (1 - is_hosted[arm]) * posterior[INFORMATION_VALUE, arm] * fraction
    return FEEDBACK_DISCOUNT * value


@kernel
def find_best_probe(
    device: Floats, leader: int, costs: Floats, max_steps: float, posterior: Floats, exponent: float
) -> tuple[int, float, float]:
    """Return the arm to serve instead of `leader`, the number of steps, and value over cost.

    `costs` has the switch costs that each arm's probe adds, or inf if it may not be probed.
    """
    noise, density = get_noise_variance(device), get_label_density(device)
    best_arm, best_steps, best_ratio = leader, max_steps, 0.0
    steps, length = 0.0, MIN_EXPLORATION_LABELS / density
    while steps < max_steps:
        steps, length = min(length, max_steps), 3 * length
        # The leader is not scored on these steps, so the comparison has twice the noise.
        block_noise = 2 * noise * exp(-exponent * log(steps * density))
        for arm in range(len(costs)):
            variance = posterior[LOSS_VARIANCE, arm]
            fraction = variance / (variance + posterior[LOSS_VARIANCE, leader] + block_noise)
            gap = posterior[at.PROBE_COST_RATE, arm]
            # The last term is for the round trip, so that no probe is free.
            cost = costs[arm] + steps * gap + 0.01 * device[at.LOSS_UNIT]
            ratio = posterior[INFORMATION_VALUE, arm] * fraction / cost
            if ratio > best_ratio:
                best_arm, best_steps, best_ratio = arm, steps, ratio
    return best_arm, best_steps, best_ratio


@kernel
def _get_max_saving(device: Floats) -> float:
    """Return the most that another arm is likely to save per step: a part of the present loss."""
    mean = get_mean_loss(device)
    return float(device[at.LATEST_MEAN] if device[at.LOSS_COUNT] else mean) / 4 + mean / 10


@kernel
def _get_mean_excess(z_score: float) -> float:
    """Return the mean of max(0, X - `z_score`) for a standard normal X."""
    if z_score > 6:
        return 0.0
    return exp(-z_score * z_score / 2) / sqrt(2 * pi) - z_score * erfc(z_score / sqrt(2)) / 2


@kernel
def _interpolate(lone_value: float, fleet_value: float, weight: float) -> float:
    """Return the geometric mean of two positive values, with `weight` on `fleet_value`."""
    if weight == 0:
        return lone_value
    return lone_value * exp(weight * log(fleet_value / lone_value))
