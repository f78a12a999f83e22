"""The cases of each check."""

from collections.abc import Iterator

from msgspec.structs import replace

from armful.adapters.checks.case import RANDOM_LOSSES, Case, LossPattern
from armful.adapters.checks.subject import Subject
from armful.adapters.checks.subprocess_determinism import make_subprocess_case
from armful.engine.hosting.app import Arm
from armful.engine.protocol.messages import MAX_CONTEXTS

_LONG_RUN_STEPS = 200_000
_LONG_RUN_DECISIONS = 40_000  # more than the 33,000 steps at which a naive Exp3 overflows
_FEW_CONTEXTS = ("", "day", "night", "rain")
_MANY_CONTEXTS = ("", "a/b:c", "ü 1", *(f"context{n}" for n in range(MAX_CONTEXTS - 2)))


def generate_boundary_cases(subject: Subject) -> Iterator[Case]:
    for app in subject.environment.list_boundary_apps(subject.policy.needs):
        yield from _repeat_with_seeds(subject, Case(app, max_decisions=40))


def generate_typical_cases(subject: Subject) -> Iterator[Case]:
    for app in subject.list_typical_apps():
        case = Case(app, steps=10_000, min_decisions=30, max_decisions=300)
        yield from _repeat_with_seeds(subject, case)


def generate_subprocess_cases(subject: Subject) -> Iterator[Case]:
    yield make_subprocess_case(subject)


def generate_restoration_cases(subject: Subject) -> Iterator[Case]:
    yield from generate_typical_cases(subject)
    for case in generate_typical_cases(subject):
        next_app = subject.environment.list_changed_apps(case.app)[0]
        yield replace(case, irregular_labels=True, next_app=next_app, max_decisions=100)


def generate_extreme_loss_cases(subject: Subject) -> Iterator[Case]:
    for loss in (0, 5e-324):
        yield _make_long_case(subject, LossPattern(loss, loss), 0.025)
    yield _make_long_case(subject, replace(_make_one_sided_losses(subject), noise="swap"), 0.125)
    yield _make_long_case(subject, _make_one_sided_losses(subject))
    yield _make_long_case(subject, LossPattern(1, 1), 0.5)


def generate_long_cases(subject: Subject) -> Iterator[Case]:
    yield _make_long_case(subject, _make_one_sided_losses(subject))
    yield replace(_make_long_case(subject, RANDOM_LOSSES, 0.1), irregular_labels=True)


def generate_learning_cases(subject: Subject) -> Iterator[Case]:
    for app in subject.list_typical_apps():
        first, second, *_, last = subject.environment.list_arm_names(app)
        # In the last two, rounding the losses would make all arms equal.
        for losses in (
            LossPattern(0.1, 0.9, first, "bernoulli"),
            LossPattern(0.05, 0.45, last),
            LossPattern(0.55, 0.95, second),
        ):
            yield from _require_learning(subject, Case(app, losses))


def generate_irregular_label_cases(subject: Subject) -> Iterator[Case]:
    for case in generate_typical_cases(subject):
        yield replace(case, irregular_labels=True)
    app = subject.list_typical_apps()[-1]
    if subject.policy.kind == "hosting":
        yield Case(app, served_only=True)
    for best in subject.environment.list_arm_names(app)[1:4]:
        case = Case(app, LossPattern(0.1, 0.9, best, "bernoulli"), irregular_labels=True)
        yield from _require_learning(subject, case)


def generate_config_change_cases(subject: Subject) -> Iterator[Case]:
    environment = subject.environment
    for app in subject.list_typical_apps():
        for next_app in environment.list_changed_apps(app):
            yield from _repeat_with_seeds(subject, Case(app, next_app=next_app))
    app = subject.list_typical_apps()[-1]
    extended_app = environment.list_changed_apps(app)[0]
    losses = LossPattern(0.1, 0.9, best=environment.list_arm_names(extended_app)[-1])
    yield from _require_learning(subject, Case(app, losses, next_app=extended_app))


def generate_late_label_cases(subject: Subject) -> Iterator[Case]:
    app = subject.list_typical_apps()[-1]
    for next_app in subject.environment.list_changed_apps(app):
        for delay in (30, 1000):
            case = Case(app, steps=2 * delay, max_decisions=100, label_delay=delay)
            yield from _repeat_with_seeds(subject, replace(case, next_app=next_app))
    # If the leases are short, this exceeds `max_open_leases`.
    yield Case(app, steps=4000, max_decisions=800, label_delay=2000)
    yield Case(app, steps=800, max_decisions=800, label_delay=400)


def generate_memory_cases(subject: Subject) -> Iterator[Case]:
    app = subject.list_typical_apps()[-1]
    names = subject.environment.list_arm_names(app)
    arms = tuple(Arm(name, size_mb=index + 1.0) for index, name in enumerate(names))
    app = replace(app, arms=arms, capacity=app.capacity + 1)
    with_roles = replace(app, default_arm=names[2], fallback_arm=names[0])
    for memory_mb in (
        1,
        3,
        len(arms),
        2 * len(arms) - 1,
        len(arms) * subject.policy.needs.capacity,
    ):
        for variant in (app, with_roles):
            yield from _repeat_with_seeds(subject, Case(variant, memory_mb=memory_mb))
    # The best arm is the largest, so other arms must be unloaded for it.
    memory_mb = 1 + len(arms) * subject.policy.needs.capacity
    case = Case(with_roles, LossPattern(0.1, 0.9, names[-1]), memory_mb=memory_mb)
    yield from _require_learning(subject, case)


def generate_context_cases(subject: Subject) -> Iterator[Case]:
    for app in subject.list_typical_apps():
        next_app = subject.environment.list_changed_apps(app)[1]
        for contexts in (_FEW_CONTEXTS, _MANY_CONTEXTS):
            yield from _repeat_with_seeds(subject, Case(app, contexts=contexts, next_app=next_app))
    losses = LossPattern(0.1, 0.9, subject.environment.list_arm_names(app)[1])
    yield from _require_learning(subject, Case(app, losses, contexts=_FEW_CONTEXTS))


def generate_context_shift_cases(subject: Subject) -> Iterator[Case]:
    app = subject.list_typical_apps()[-1]
    app = replace(app, capacity=max(app.capacity, len(_FEW_CONTEXTS) + 1))
    losses = LossPattern(0.1, 0.9, subject.environment.list_arm_names(app)[1], "bernoulli")
    case = Case(app, losses, contexts=_FEW_CONTEXTS, context_shift=True)
    yield from _require_learning(subject, case)


def generate_single_case(subject: Subject) -> Iterator[Case]:
    yield Case(subject.list_typical_apps()[-1], can_shrink=False)


def generate_peer_cases(subject: Subject) -> Iterator[Case]:
    app = subject.list_typical_apps()[-1]
    yield Case(app, peer_losses=_make_one_sided_losses(subject))


def generate_fleet_learning_cases(subject: Subject) -> Iterator[Case]:
    app = subject.list_typical_apps()[-1]
    _, own_best, other_best, *_ = subject.environment.list_arm_names(app)
    losses = LossPattern(0.1, 0.9, own_best, "bernoulli")
    contexts = _FEW_CONTEXTS if subject.policy.kind == "hosting" else ("",)
    next_app = subject.environment.list_changed_apps(app)[0]
    yield Case(app, next_app=next_app, contexts=contexts, peer_losses=losses, peer_copies=10_000)
    for peer_losses in (losses, replace(losses, best=other_best)):
        case = Case(app, losses, peer_losses=peer_losses, peer_copies=100)
        yield from _require_learning(subject, case)


def generate_long_fleet_cases(subject: Subject) -> Iterator[Case]:
    yield replace(_make_long_case(subject, RANDOM_LOSSES), can_shrink=False)


def _repeat_with_seeds(subject: Subject, case: Case) -> Iterator[Case]:
    for seed in range(subject.effort):
        yield replace(case, app=replace(case.app, seed=seed))


def _require_learning(subject: Subject, case: Case) -> Iterator[Case]:
    case = replace(case, max_decisions=_LONG_RUN_DECISIONS, must_learn=True, can_shrink=False)
    return _repeat_with_seeds(subject, case)


def _make_long_case(subject: Subject, losses: LossPattern, length_factor: float = 1.0) -> Case:
    factor = length_factor * subject.effort
    steps, max_decisions = int(factor * _LONG_RUN_STEPS), int(factor * _LONG_RUN_DECISIONS)
    return Case(subject.list_typical_apps()[-1], losses, steps, 64, max_decisions)


def _make_one_sided_losses(subject: Subject) -> LossPattern:
    return LossPattern(0, 1, best=f"{subject.environment.unit}1")
