"""The properties of one device's policy. Each function raises if its property does not hold."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from armful.adapters.checks.case import Case
from armful.adapters.checks.run import CheckRun
from armful.adapters.checks.state_statistics import StateStatistics, measure_state
from armful.adapters.checks.subject import PropertyViolationError, StateSample, Subject

MIN_BEST_FRACTION = 0.6

# Most policies need only the first. One tuned for the worst case learns at a rate of 1/√horizon.
_LEARNING_STEPS = (4000, 40_000, 400_000)
# No count, sum or score reaches this without exponential growth.
_OVERFLOW_MAGNITUDE = 1e30
_ABSENT = StateStatistics()


def verify_valid_decisions(subject: Subject, case: Case) -> None:
    """The policy raises nothing, and its decisions and fleet statistics are valid."""
    subject.create_run(case, "inspect").finish()


def verify_determinism(subject: Subject, case: Case) -> None:
    """Two runs with the same seed make the same decisions."""
    # Interleaved, like two devices of one engine, so that any shared state has an effect.
    first, second = subject.create_run(case), subject.create_run(case)
    compare_decisions(first, second, "one run", "another with the same seed")


def verify_restoration(subject: Subject, case: Case) -> None:
    """Saving and restoring the state at each decision changes no decision."""
    expected, actual = list(subject.create_run(case)), subject.create_run(case, "live")
    compare_decisions(expected, actual, "without saving", "saved and restored at each decision")


def compare_decisions(
    expected: Iterable[Any], actual: Iterable[Any], expected_label: str, actual_label: str
) -> None:
    """Raise at the first difference, showing each side after its label."""
    for number, (first, second) in enumerate(zip(expected, actual, strict=False), 1):
        if first != second:
            pairs = enumerate(zip(str(first), str(second), strict=False))
            index = next((index for index, (left, right) in pairs if left != right), 0)
            raise PropertyViolationError(
                f"decision {number:,} differs.\n{expected_label}: {_excerpt_text(first, index)}\n"
                f"{actual_label}: {_excerpt_text(second, index)}"
            )


def verify_finite_state(subject: Subject, case: Case) -> None:
    """The state gains no NaN, and does not overflow."""
    samples = subject.sample_state(case)
    for name, last in samples[-1].attributes.items():
        history = [sample.attributes.get(name, _ABSENT) for sample in samples]
        # Both are also used as sentinels. So those that precede the first loss are allowed, and
        # so is an infinity that no growing value led up to.
        if last.nan_count > history[0].nan_count:
            value, counts = "NaN", [each.nan_count for each in history]
        elif last.infinity_count and max(h.max_magnitude for h in history) > _OVERFLOW_MAGNITUDE:
            value, counts = "infinity", [each.infinity_count for each in history]
        else:
            continue
        index = next((index for index, count in enumerate(counts) if count > counts[0]), -1)
        raise PropertyViolationError(f"self.{name} holds {value} by step {samples[index].step:,}")


def verify_bounded_state(subject: Subject, case: Case) -> None:
    """No attribute is still growing at the end of a long run."""
    samples = subject.sample_state(case)
    last = samples[-1]

    def find_peak(name: str, fraction: float) -> tuple[int, StateSample]:
        prefix = [s for s in samples if s.decision_count <= max(1, fraction * last.decision_count)]
        return max(each.attributes.get(name, _ABSENT).value_count for each in prefix), prefix[-1]

    for name, statistics in last.attributes.items():
        count, (early_count, early_sample) = statistics.value_count, find_peak(name, 0.25)
        # A sliding window also grows at first, but has stopped by the last quarter.
        if count > 1.5 * early_count + 16 and count > 1.05 * find_peak(name, 0.75)[0]:
            raise PropertyViolationError(
                f"self.{name} grew from {early_count:,} values at step {early_sample.step:,} to "
                f"{count:,} at step {last.step:,}, and is still growing"
            )


def verify_learning(subject: Subject, case: Case) -> None:
    """The decisions are valid and, if the case and the policy say so, serve the best arm."""
    if not (case.must_learn and subject.policy.learns):
        verify_valid_decisions(subject, replace(case, max_decisions=min(case.max_decisions, 200)))
        return
    run = run_until_learned(subject, case)
    if (fraction := run.compute_best_fraction()) >= MIN_BEST_FRACTION:
        return
    best = "each context's best arm" if case.context_shift else case.losses.best
    message = (
        f"{best} served {fraction:.0%} of the second half of {run.simulator.step:,} steps, and "
        f"must serve {MIN_BEST_FRACTION:.0%}"
    )
    attributes = measure_state(run.learner.policy)
    if nan_names := [name for name, statistics in attributes.items() if statistics.nan_count]:
        message += f". self.{nan_names[0]} holds NaN"
    raise PropertyViolationError(message)


def verify_context_learning(subject: Subject, case: Case) -> None:
    """A policy that returns `serve_by_context` serves each context's best arm."""
    run = subject.create_run(replace(case, steps=_LEARNING_STEPS[1], max_decisions=1000))
    if any(decision.serve_by_context for decision in run):
        verify_learning(subject, case)


def run_until_learned(subject: Subject, case: Case) -> CheckRun:
    """Return the first of increasingly long runs that serves the best arm, or else the last."""
    for steps in _LEARNING_STEPS:
        apps = (case.app, case.next_app)
        app, next_app = (app and subject.environment.set_horizon(app, steps) for app in apps)
        run = subject.create_run(replace(case, app=app, next_app=next_app, steps=steps)).finish()
        if run.compute_best_fraction() >= MIN_BEST_FRACTION:
            subject.learning_steps = max(subject.learning_steps, steps)
            break
        if run.simulator.decision_id >= case.max_decisions:
            break
    return run


def _excerpt_text(value: object, index: int) -> str:
    text, start, end = str(value), max(0, index - 100), index + 60
    return "..." * (start > 0) + text[start:end] + "..." * (end < len(text))
