"""The functions behind `armful check` and `armful.testing`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from armful.adapters.checks.case import Case
from armful.adapters.checks.definitions import CHECK_DEFINITIONS
from armful.adapters.checks.results import CheckResult, Failure, Report
from armful.adapters.checks.state_file import read_state_file
from armful.adapters.checks.subject import Subject
from armful.adapters.checks.suite import generate_speed, generate_state_file, run_checks
from armful.adapters.checks.worker import iterate_in_worker
from armful.adapters.policies.worker_process import WorkerError
from armful.engine.protocol.errors import ArmfulError, format_suggestion
from armful.engine.sessions.learner import PolicyType, build_policy

CHECKS = tuple(CHECK_DEFINITIONS)
"""The names of the checks, in execution order."""
MAX_EFFORT = 1000

FilePath = str | os.PathLike[str]

_WORKER_FAILURE_FIX = (
    "Bound every loop and allocation, wait for nothing, and never exit the process. A live engine "
    "stops such a call, and the device keeps its previous decision."
)


def check(
    policy: str | PolicyType,
    *only: str,
    params: Mapping[str, Any] | None = None,
    effort: int = 1,
    state_files: Iterable[FilePath] = (),
    on_result: Callable[[CheckResult], object] | None = None,
) -> Report:
    """Run the checks named in `only` on `policy`, or else run all and measure its speed.

    `policy` is a name or a class, and `params` has its parameters. `effort` multiplies the seeds
    of the short runs and the length of the long ones. `state_files` are files that `save_state`
    wrote for earlier versions of the policy. `on_result` receives each result as it is known.
    """
    for name in only:
        if name not in CHECKS:
            raise ArmfulError(f"There is no check {name!r}. {format_suggestion(name, CHECKS)}")
    subject = _create_subject(policy, params, effort, state_files)
    results, speed = [], None
    for result in _run_isolated(subject, [name for name in CHECKS if name in only or not only]):
        results.append(result)
        if on_result:
            on_result(result)
    if not only and not any(result.failure for result in results):
        with suppress(WorkerError):
            (speed,) = list(iterate_in_worker(generate_speed, subject)) or (None,)
    return Report(subject.name, results, speed)


def assert_passes(
    policy: str | PolicyType,
    *only: str,
    params: Mapping[str, Any] | None = None,
    effort: int = 1,
    state_files: Iterable[FilePath] = (),
) -> None:
    """Raise AssertionError, with the case and the fix, if `check` with these arguments fails."""
    __tracebackhide__ = True  # for pytest
    report = check(policy, *only or CHECKS, params=params, effort=effort, state_files=state_files)
    if report.failed:
        failures = [str(result) for result in report.verdicts if result.failure]
        raise AssertionError("\n".join([report.format_summary(), *failures]))


def save_state(
    policy: str | PolicyType, path: FilePath, *, params: Mapping[str, Any] | None = None
) -> None:
    """Train `policy` with `params`, and write its state to a new file at `path`.

    Pass that file in `state_files` to check later versions of the policy.
    """
    if os.path.lexists(path):
        raise ArmfulError(f"{path} exists already. Keep one state file for each version.")
    subject = _create_subject(policy, params, 1, ())
    try:
        (content,) = iterate_in_worker(generate_state_file, subject)
        Path(path).write_bytes(content)
    except WorkerError as error:
        raise ArmfulError(f"The state was not saved: {subject.name} {error}") from None
    except OSError as error:
        raise ArmfulError(f"{path}: {error.strerror}.") from None


def _create_subject(
    policy: str | PolicyType,
    params: Mapping[str, Any] | None,
    effort: int,
    state_files: Iterable[FilePath],
) -> Subject:
    if not (isinstance(effort, int) and 1 <= effort <= MAX_EFFORT):
        raise ArmfulError(f"effort must be an integer from 1 to {MAX_EFFORT}, not {effort!r}.")
    paths = [state_files] if isinstance(state_files, str | os.PathLike) else state_files
    subject = Subject(policy, params or {}, effort, list(map(Path, paths)))
    name = subject.name
    build_policy(subject.policy, name, subject.params)
    for path in subject.state_files:
        read_state_file(path, subject.policy.kind)
    substitute = "fal" if subject.policy.kind == "staged" else "fixed"
    is_built_in = subject.policy.__module__.startswith("armful.plugins.")
    _compile_kernels(subject.policy if is_built_in else substitute)
    return subject


@cache
def _compile_kernels(built_in_policy: str | PolicyType) -> None:
    """Run Armful's own compiled code before forking, so that compiling counts toward no timeout."""
    subject = Subject(built_in_policy, {})
    case = Case(subject.list_typical_apps()[-1], max_decisions=3)
    subject.create_run(case, "inspect").finish()


def _run_isolated(subject: Subject, names: Sequence[str]) -> Iterator[CheckResult]:
    """Yield each check's result, starting a new worker after one that timed out or exited."""
    results: list[CheckResult] = []
    while remaining := names[len(results) :]:
        try:
            for result in iterate_in_worker(run_checks, subject, remaining, tuple(results)):
                results.append(result)
                yield result
        except WorkerError as error:
            name, progress = names[len(results)], subject.progress
            message = f"{progress.describe_position()}: the policy {error}"
            failure = Failure(progress.case, message, _WORKER_FAILURE_FIX, str(error))
            results.append(CheckResult(name, "FAIL", CHECK_DEFINITIONS[name].description, failure))
            yield results[-1]
