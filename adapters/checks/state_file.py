"""Sample state from one version of a policy, and the property that a later version migrates it."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from armful.adapters.checks.case import Case, LossPattern
from armful.adapters.checks.properties import MIN_BEST_FRACTION, run_until_learned
from armful.adapters.checks.run import CheckRun
from armful.adapters.checks.subject import PropertyViolationError, Subject
from armful.engine import state
from armful.engine.core.policy import BasePolicy
from armful.engine.protocol.errors import ArmfulError
from armful.engine.sessions.learner import PolicyType

_UNLABELLED_DECISION_COUNT = 20


class StateFile(Struct, frozen=True, tag="armful-policy-state-1", tag_field="format"):
    """A device's state after it has learned, while its last lease awaits labels."""

    kind: str
    app: dict[str, Any]
    best_arm: str
    step: int
    hosted: tuple[int, ...]
    state: bytes
    decision: bytes
    """The last decision, without its note."""
    note: bytes
    best_fraction: float
    """How often the policy that saved `state` serves `best_arm` from it, with no more labels."""


def create_state_file(subject: Subject) -> bytes:
    """Train the policy, and return the content of its state file."""
    app = subject.list_typical_apps()[-1]
    best_arm = subject.environment.list_arm_names(app)[-2]
    run = run_until_learned(subject, _make_case(app, best_arm))
    learner, lease = run.learner, run.last_lease
    sample = StateFile(
        subject.policy.kind,
        msgspec.to_builtins(replace(run.case.app, policy="", params={})),
        best_arm,
        lease.start,
        run.simulator.kernel.hosted,
        learner.save(),
        state.dump(replace(lease.decision, note=None)),
        learner.encode_note(lease.decision.note),
        0.0,
    )
    sample = replace(sample, best_fraction=_measure_best_fraction(subject, sample))
    return msgspec.json.format(msgspec.json.encode(sample)) + b"\n"


def read_state_file(path: Path, kind: str) -> StateFile:
    """Read the file at `path`. Raises `ArmfulError` unless a policy of this `kind` saved it."""
    try:
        sample = msgspec.json.decode(path.read_text("utf-8-sig"), type=StateFile)
    except OSError as error:
        raise ArmfulError(f"{path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ArmfulError(f"{path} is not from `armful check --save-state`: {error}") from None
    if sample.kind != kind:
        raise ArmfulError(f"{path} has a {sample.kind} policy's state, and this is a {kind} one.")
    return sample


def has_required_migration(policy: PolicyType) -> bool:
    """Return whether `policy` defines `migrate_state`, or has no earlier state version."""
    classes = (cls for cls in policy.__mro__ if cls is not BasePolicy)
    return policy.state_version == 1 or any("migrate_state" in vars(cls) for cls in classes)


def verify_migration(subject: Subject, case: Case) -> None:
    """Each state file restores, accepts its pending labels, and retains what it had learned."""
    policy = subject.policy
    if not has_required_migration(policy):
        raise PropertyViolationError(
            f"state_version is {policy.state_version}, and migrate_state is not defined"
        )
    for path in subject.state_files:
        sample = read_state_file(path, policy.kind)
        _restore_run(subject, sample, has_labels=True).finish()
        fraction = _measure_best_fraction(subject, sample)
        if sample.best_fraction >= MIN_BEST_FRACTION and fraction < sample.best_fraction / 2:
            raise PropertyViolationError(
                f"restored from {path}, it serves the best {subject.environment.unit} at "
                f"{fraction:.0%} of the steps; the version that saved it, at "
                f"{sample.best_fraction:.0%}"
            )


def _make_case(app: Any, best_arm: str) -> Case:
    return Case(app, LossPattern(0.1, 0.9, best_arm), max_decisions=40_000, must_learn=True)


def _restore_run(subject: Subject, sample: StateFile, has_labels: bool) -> CheckRun:
    app = msgspec.convert(sample.app, type(subject.list_typical_apps()[0]))
    count = _UNLABELLED_DECISION_COUNT
    case = replace(_make_case(app, sample.best_arm), min_decisions=count, max_decisions=count)
    run = subject.create_run(replace(case, has_labels=has_labels), "live")
    run.saved_state = sample.state
    run.simulator.step, run.simulator.kernel.hosted = sample.step, sample.hosted
    decision = run.learner.problem.validate_decision(state.load(sample.decision))
    run.run_lease(replace(decision, note=run.learner.decode_note(sample.note)))
    return run


def _measure_best_fraction(subject: Subject, sample: StateFile) -> float:
    return _restore_run(subject, sample, has_labels=False).finish().compute_best_fraction()
