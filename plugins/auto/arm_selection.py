"""The set of arms to host, for the device's mix of contexts, its slots and its memory."""

from math import inf

import numpy as np

from armful.engine.core.arrays import Floats, Ints
from armful.plugins.auto import layout as at
from armful.plugins.auto.compilation import kernel
from armful.plugins.auto.value_of_information import compute_improvement


@kernel
def can_add_arm(arms: Floats, selected: Ints, count: int, arm: int, summary: Floats) -> bool:
    """Return whether `arm` fits beside the first `count` arms of `selected`."""
    slot_count, size_mb = int(arm != summary[at.FALLBACK_ARM]), arms[arm, at.SIZE_MB]
    for slot in range(count):
        if selected[slot] == arm:
            return False
        slot_count += selected[slot] != summary[at.FALLBACK_ARM]
        size_mb += arms[selected[slot], at.SIZE_MB]
    return bool(slot_count <= summary[at.SLOT_COUNT] and size_mb <= summary[at.MEMORY_MB])


@kernel
def select_leader(
    arms: Floats, mix: Floats, means: Floats, posterior: Floats, summary: Floats, selected: Ints
) -> int:
    """Return the first arm of the set with the least expected cost. `selected` is overwritten.

    That is the best single arm, unless a set without it is better, such as two small specialists
    in place of one large model. Sets are completed greedily from several first arms.
    """
    context_count, arm_count = means.shape
    costs = np.empty(arm_count)
    leader = small_leader = -1
    for arm in range(arm_count):
        costs[arm] = posterior[at.PRICE, arm]
        for context in range(context_count):
            costs[arm] += mix[context] * means[context, arm]
        if not posterior[at.IS_UNTESTED, arm]:
            if leader < 0 or costs[arm] < costs[leader]:
                leader = arm
            is_small = 2 * arms[arm, at.SIZE_MB] <= summary[at.MEMORY_MB]
            if is_small and (small_leader < 0 or costs[arm] < costs[small_leader]):
                small_leader = arm
    if summary[at.SLOT_COUNT] < 2 or (context_count == 1 and small_leader == leader):
        return leader

    is_candidate = np.zeros(arm_count)
    is_candidate[leader if small_leader < 0 else small_leader] = 1.0
    for context in range(context_count):
        best_arm, best_cost = leader, inf
        for arm in range(arm_count):
            cost = means[context, arm] + posterior[at.PRICE, arm]
            if cost < best_cost and not posterior[at.IS_UNTESTED, arm]:
                best_arm, best_cost = arm, cost
        if mix[context] * context_count > 0.2:
            is_candidate[best_arm] = 1.0
    best_arm, best_cost, best_means = leader, inf, np.empty(context_count)
    for index in range(-1, arm_count):
        first = leader if index < 0 else index
        if index >= 0 and (first == leader or not is_candidate[first]):
            continue
        selected[0], count, cost, has_leader = first, 1, costs[first], False
        for context in range(context_count):
            best_means[context] = means[context, first]
        while True:
            added, added_gain = -1, 0.0
            for arm in range(arm_count):
                gain = -posterior[at.PRICE, arm]
                for context in range(context_count):
                    gain += mix[context] * max(0.0, best_means[context] - means[context, arm])
                if count == 1:
                    gain += posterior[at.SAVING_RATE, arm]
                is_eligible = gain > added_gain and not posterior[at.IS_UNTESTED, arm]
                if is_eligible and can_add_arm(arms, selected, count, arm, summary):
                    added, added_gain = arm, gain
            if added < 0:
                break
            selected[count], count, cost = added, count + 1, cost - added_gain
            has_leader = has_leader or added == leader
            for context in range(context_count):
                best_means[context] = min(best_means[context], means[context, added])
        if cost < best_cost:
            best_arm, best_cost = (leader if has_leader else first), cost
    return best_arm


@kernel
def compute_displaced_gain(
    hosted_arms: Ints, leader: int, mix: Floats, means: Floats, posterior: Floats, summary: Floats
) -> float:
    """Return the loss per step that the least useful hosted arm saves beside `leader`."""
    least_gain, slot_count = inf, 0
    for arm in hosted_arms:
        slot_count += arm != summary[at.FALLBACK_ARM]
        if arm != leader and arm != summary[at.FALLBACK_ARM]:
            gain = posterior[at.SAVING_RATE, arm]
            for context in range(len(mix)):
                gain += mix[context] * max(0.0, means[context, leader] - means[context, arm])
            least_gain = min(least_gain, gain)
    return least_gain if slot_count > 1 else 0.0


@kernel
def fill_slots(
    device: Floats,
    arms: Floats,
    is_hosted: Floats,
    mix: Floats,
    means: Floats,
    variances: Floats,
    posterior: Floats,
    summary: Floats,
    selected: Ints,
    count: int,
) -> int:
    """Add arms after the first `count` of `selected` while they repay their price.

    Return the new count. The first arm is the leader.
    """
    context_count, arm_count = means.shape
    fallback_arm = int(summary[at.FALLBACK_ARM])
    if fallback_arm >= 0 and can_add_arm(arms, selected, count, fallback_arm, summary):
        selected[count], count = fallback_arm, count + 1
    best_arms, gains = np.empty(context_count, np.int64), np.empty(arm_count)
    for context in range(context_count):
        best_arms[context] = selected[0]
    is_stale, compared_count = True, 1
    while count - (fallback_arm >= 0) < summary[at.SLOT_COUNT]:
        for slot in range(compared_count, count):
            arm = selected[slot]
            gains[arm] = -inf
            for context in range(0 if posterior[at.IS_UNTESTED, arm] else context_count):
                if means[context, arm] < means[context, best_arms[context]]:
                    best_arms[context], is_stale = arm, True
        compared_count = count
        for arm in range(arm_count if is_stale else 0):
            gains[arm] = posterior[at.SAVING_RATE, arm] - posterior[at.SLOT_PRICE, arm]
            for context in range(context_count):
                best_arm = best_arms[context]
                gap = means[context, arm] - means[context, best_arm]
                variance = variances[context, arm] + variances[context, best_arm]
                gain = compute_improvement(device, arms, posterior, arm, gap, variance)
                gain = gain * posterior[at.INFORMATION_RATE, arm] + max(0.0, -gap)
                gains[arm] += mix[context] * gain
            if arms[arm, at.IS_NEW] and not is_hosted[arm]:  # only a trial loads a new arm
                gains[arm] = -inf
        is_stale = False
        added = 0
        for arm in range(arm_count):
            if gains[arm] > gains[added]:
                added = arm
        if gains[added] < 0:
            break
        gains[added] = -inf
        if can_add_arm(arms, selected, count, added, summary):
            selected[count], count = added, count + 1
    return count
