"""The properties of a policy's fleet statistics. Each function raises if one does not hold."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from armful.adapters.checks.case import Case
from armful.adapters.checks.subject import PropertyViolationError, Subject
from armful.adapters.simulation.observations import convert_to_closed_lease
from armful.engine.core.fleet import Contribution
from armful.engine.core.fleet_aggregator import FleetAggregator
from armful.engine.sessions.learner import Learner

# Between a quarter of a run and its end, an unbounded sum grows by a factor of 4.
_MAX_GROWTH_FACTOR = 3.0


def verify_zero_initial_statistics(subject: Subject, case: Case) -> None:
    """A device without observations adds nothing to the fleet's totals."""
    run = subject.create_run(case)
    run.learner.decide(run.simulator.get_now())
    if (key := _find_differing_key(run.learner.get_contribution(), None)) is not None:
        raise PropertyViolationError(
            f"fleet statistic {key!r} is not zero before the first observation",
            "The statistics are summed over devices, so a prior would count once for each. Share "
            "only observed values, and add the prior in decide().",
        )


def verify_independence_from_fleet(subject: Subject, case: Case) -> None:
    """Two copies of the policy that differ only in `now.fleet` return the same statistics.

    A device may scale all of its statistics down by one factor, to limit its own influence.
    """
    run = subject.create_run(replace(case, peer_losses=None))
    fleet = subject.create_run(case).get_fleet()
    without_fleet, with_fleet = (run.restore_learner(run.learner.save()) for _ in range(2))
    now = run.simulator.get_now()
    for _ in run:
        without_fleet.decide(now)
        with_fleet.decide(replace(now, fleet=fleet))
        actual = with_fleet.get_contribution()
        expected = _scale_down(without_fleet.get_contribution(), actual)
        if (key := _find_differing_key(expected, actual)) is not None:
            raise PropertyViolationError(
                f"fleet statistic {key!r} depends on now.fleet, at step {now.step:,}",
                "Return only this device's own observations from get_fleet_statistics(). If it "
                "includes now.fleet, the devices count each other's labels again and again.",
            )
        # Without the note, since neither copy made this decision.
        observation = convert_to_closed_lease(run.last_lease.observation, None)
        without_fleet.observe(observation)
        with_fleet.observe(observation)
        now = run.simulator.get_now()


def verify_independence_from_arm_order(subject: Subject, case: Case) -> None:
    """A device that lists the arms in reverse returns the same statistics for each arm name."""
    run = subject.create_run(case)
    reversed_app = replace(case.app, arms=case.app.arms[::-1])
    learners: list[Learner[Any, Any]] = [
        subject.create_run(replace(case, app=app)).learner for app in (case.app, reversed_app)
    ]
    problem: Any = learners[1].problem
    changes = None, problem.get_arm_change(run.learner.problem)
    for _ in run:
        observation = run.last_lease.observation
        observation = replace(
            observation,
            feedback=observation.feedback[:0],
            feedback_offsets=observation.feedback_offsets[:0],
            feedback_contexts=observation.feedback_contexts[:0],
        )
        for learner, change in zip(learners, changes, strict=True):
            learner.observe(convert_to_closed_lease(observation, change))
    key = _find_differing_key(*(learner.get_contribution() for learner in learners))
    if key is not None:
        raise PropertyViolationError(
            f"fleet statistic {key!r} changes when the device lists its arms in another order",
            "Arm indices differ between devices. Put arms on the leading axes, as in [arm, field], "
            "and never use an arm's index in a key, as a value or on the field axis.",
        )


def verify_bounded_statistics(subject: Subject, case: Case) -> None:
    """The largest statistic does not grow in proportion to the number of steps."""
    run = subject.create_run(case)
    samples: list[tuple[int, float]] = []
    for _ in run:
        if not samples or run.simulator.step >= 1.05 * samples[-1][0]:
            contribution = run.learner.get_contribution()
            arrays = contribution.arrays.values() if contribution else ()
            magnitude = max((np.abs(array).max(initial=0.0) for array in arrays), default=0.0)
            samples.append((run.simulator.step, magnitude))
    last_step, last = samples[-1]
    early = max((magnitude for step, magnitude in samples if step <= last_step / 4), default=last)
    if last > _MAX_GROWTH_FACTOR * early + 1:
        raise PropertyViolationError(
            f"the largest fleet statistic grew from {early:,.0f} at step {last_step // 4:,} to "
            f"{last:,.0f} at step {last_step:,}",
            "One busy or faulty device would dominate the fleet. Scale its sums down to a maximum "
            "sample count, or discount them.",
        )


def _scale_down(source: Contribution | None, target: Contribution | None) -> Contribution | None:
    """Return `source`, scaled to the magnitude of `target` if that is smaller."""
    if source is None or target is None:
        return source
    source_sum, target_sum = (
        sum(np.abs(values).sum() for values in each.arrays.values()) for each in (source, target)
    )
    factor = target_sum / source_sum if target_sum < source_sum else 1.0
    return Contribution(source.arms, source.shapes, factor * source.values)


def _find_differing_key(first: Contribution | None, second: Contribution | None) -> str | None:
    """Compare by arm name. An absent key equals an array of zeros."""
    arms = (first or second or Contribution((), (), np.zeros(0))).arms
    totals = []
    for contribution in (first, second):
        aggregator = FleetAggregator()
        aggregator.update(None, contribution)
        totals.append(aggregator.get_statistics(arms).totals)
    for key in sorted({*totals[0], *totals[1]}):
        if not np.allclose(totals[0].get(key, 0.0), totals[1].get(key, 0.0), rtol=1e-6, atol=1e-9):
            return key
    return None
