"""Measuring a policy's speed, in replay and in a live engine."""

import time

from armful.adapters.checks.case import Case, LossPattern
from armful.adapters.checks.results import Speed
from armful.adapters.checks.subject import Subject

_MIN_REPLAY_SECONDS = 0.05
_LIVE_DECISION_COUNT = 100


def measure_speed(subject: Subject) -> Speed:
    """Time the policy on its typical app, in CPU time."""
    environment, app = subject.environment, subject.list_typical_apps()[-1]
    losses = LossPattern(0.3, 0.5, environment.list_arm_names(app)[1], "bernoulli")
    count = _LIVE_DECISION_COUNT
    live = subject.create_run(Case(app, losses, 0, count, count), "live").finish()
    for steps in (2**12, 2**15, 2**18):
        case = Case(environment.set_horizon(app, steps), losses, steps, 1, steps)
        replay, start_time = subject.create_run(case), time.process_time()
        step_count = replay.finish().simulator.step
        if (seconds := time.process_time() - start_time) > _MIN_REPLAY_SECONDS:
            break
    rate = step_count / max(seconds, time.get_clock_info("process_time").resolution)
    description = environment.describe_app(app)
    return Speed(description, rate, live.live_seconds / count, len(live.saved_state))
