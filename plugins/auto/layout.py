"""The field indices of the arrays that hold the state, the fleet statistics and the posterior.

Flat arrays are fast to save, to restore and to pass to a kernel. Unless stated otherwise, losses
are in the problem's units, and counts decay with the device's age.
"""

# `device[field]`: the state that is not specific to an arm.
(
    MAX_LOSS,  # the largest loss observed
    LOSS_UNIT,  # MAX_LOSS, or a guess while that is 0
    PRIOR_COUNT,  # the weight of the prior loss moments
    LOSS_COUNT,  # the count, sum and sum of squares of the first hosted arm's loss
    LOSS_SUM,
    LOSS_SQUARES,
    LATEST_MEAN,
    PAIRED_COUNT,  # the count and sum of squares of the other arms' differences from that loss
    PAIRED_SQUARES,
    RECENT_LOSS_SUM,  # with the decay of RECENT_COUNT
    TOTAL_LABEL_COUNT,  # does not decay
    DENSITY_LABEL_COUNT,  # the labels received over DENSITY_STEP_COUNT steps
    DENSITY_STEP_COUNT,
    SHADOW_LABEL_COUNT,  # of the labels for several hosted arms, those with two or more losses
    SERVED_ONLY_LABEL_COUNT,  # and those with one
    LABELLED_UNTIL,  # the step after the latest labelled step
    HEDGE_REGRET,  # the loss of the serve rules used, less that of Hedge; does not decay
    RULE_LABEL_COUNT,
    RULE_LOSSES,  # the first of RULE_COUNT fields
) = range(19)
RULE_COUNT = 7
FILTER_COUNT = 5
FILTER_LOG_WEIGHTS = RULE_LOSSES + RULE_COUNT  # the first of FILTER_COUNT fields
DEVICE_FIELD_COUNT = FILTER_LOG_WEIGHTS + FILTER_COUNT

# `arms[arm, field]`
(
    SWITCH_COST,
    SIZE_MB,
    PERTURBATION,  # a standard normal draw, fixed for each device and arm
    LABEL_COUNT,  # does not decay
    RECENT_COUNT,  # the arm's share of the recent labels
    IS_INITIALIZED,  # 1 once the Kalman filters have a level for the arm
    PARTNER_SAVING,  # the loss that it saved beside a leader, over PARTNER_COUNT labels
    PARTNER_COUNT,
    HOSTED_FROM,  # the step range of its latest stay
    HOSTED_UNTIL,
    IS_AUDITED,  # 1 from an audit until its labels arrive
    IS_NEW,  # 1 from a config change that adds the arm until it has enough labels
    NEXT_TRIAL_STEP,  # the earliest step of its next trial, or UNSCHEDULED
    ARM_FIELD_COUNT,
) = range(14)
UNSCHEDULED = -1.0

# `filters[filter, arm, field]` and `estimates[row, arm, field]` have one more arm index, SHARED,
# for the part of the loss that all arms have in common.
SHARED = -1
LEVEL, DRIFT, LEVEL_VARIANCE, COVARIANCE, DRIFT_VARIANCE, FILTER_FIELD_COUNT = range(6)
# Row 0 of `estimates` covers all contexts, and row 1 + c covers context c. A precision is relative
# to the squared loss scale. At index SHARED, the second field is a variance instead.
MEAN, PRECISION = range(2)
SHARED_VARIANCE = PRECISION

# `contexts[context, field]`. Context 0 is "", which also stands for contexts beyond the limit.
CONTEXT_COUNT, CONTEXT_LOSS_SUM = range(2)

# Fleet statistics. Each is additive, and bounded for one device.
(
    SHARED_DEVICE_COUNT,  # the devices that have labels
    SHARED_LABEL_COUNT,
    SHARED_SCALE_WEIGHT,
    SHARED_SCALE_SUM,
    SHARED_RULE_COUNT,
    SHARED_RULE_LOSSES,  # the first of RULE_COUNT fields
) = range(6)
SHARED_DEVICE_FIELD_COUNT = SHARED_RULE_LOSSES + RULE_COUNT
(
    DIAGONAL,  # of the information matrix
    ADVANTAGE_SUM,  # weight * (the arm's loss - the device's mean loss) / loss scale
    ADVANTAGE_SQUARES,
    CONTRAST_WEIGHT,  # the weight that remains after the device's mean is removed
    CONTRAST_WEIGHT_SQUARES,
    SAMPLING_VARIANCE_SUM,
    LEVEL_WEIGHT,  # weight * the arm's share of the device's recent labels
    LEVEL_SUM,  # that, times the device's recent mean loss
    SHARED_ARM_LABEL_COUNT,
    WEIGHT_SUM,
    SHARED_ARM_FIELD_COUNT,
) = range(11)
DEVIATION_SUM, DEVIATION_WEIGHT, CONTEXT_SHARE, SHARED_CONTEXT_FIELD_COUNT = range(4)

# `posterior[field, arm]`. Means have an arbitrary common offset.
(
    LOSS_MEAN,
    LOSS_VARIANCE,
    FLEET_VARIANCE,  # the part of LOSS_VARIANCE that other devices' labels can remove
    PERSISTENCE,  # the covariance of the loss now with its sum over the horizon
    EVIDENCE_COUNT,  # the labels of the device and of related devices
    MARGIN,  # what the arm must gain to be preferred to the default arm
    IS_UNTESTED,  # 1 if the arm may serve only as a canary
    PRICE,  # the cost per step of loading the arm as the leader
    SLOT_PRICE,  # and of loading it into a spare slot
    INFORMATION_VALUE,  # the loss that exact knowledge of the arm would save
    INFORMATION_RATE,  # the value per step of hosting it, for each unit of expected improvement
    SAVING_RATE,  # the loss per step that it is expected to save beside a leader
    PROBE_COST_RATE,  # the loss per step that a probe of it adds, or inf if it is not probed
    POSTERIOR_FIELD_COUNT,
) = range(14)

# `summary[field]`: the scalar inputs and outputs of one decision.
(
    STEP,
    SLOT_COUNT,
    MEMORY_MB,
    DEFAULT_ARM,  # -1 for none, as in the other arm fields
    FALLBACK_ARM,
    FEEDBACK_COST,  # -1 if full feedback is unavailable
    OTHER_DEVICE_COUNT,
    HAS_NEW_LABELS,
    LEASE_DRAW,  # uniform in 0..1
    LOSS_SCALE,
    FLEET_WEIGHT,  # from 0, for a lone or unrelated device, to 1
    NOISE_EXPONENT,
    DRIFT_RATE,
    LOSS_OFFSET,  # converts LOSS_MEAN to an absolute loss
    LOSS_OFFSET_VARIANCE,
    LEADER,
    PURPOSE,
    EXPLORED_ARM,
    LEASE_STEPS,
    FEEDBACK_COUNT,
    SERVE_RATE,
    SERVE_DECAY,
    HAS_FIXED_SHARES,
    TRANSIENT_VARIANCE,  # of an arm's advantage, which more labels do not remove
    MAX_PEER_WEIGHT,
    MAX_PEER_LOSS,
    SUMMARY_FIELD_COUNT,
) = range(27)

# The values of PURPOSE.
EXPLOIT, WAIT, PROBE, AUDIT, TRIAL, HOLD = range(6)
