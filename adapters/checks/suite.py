"""Evaluating a sequence of checks, in the worker process."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from armful.adapters.checks.definitions import CHECK_DEFINITIONS
from armful.adapters.checks.results import CheckResult, Failure, Speed
from armful.adapters.checks.run import CaseDeclinedError
from armful.adapters.checks.speed import measure_speed
from armful.adapters.checks.state_file import create_state_file
from armful.adapters.checks.subject import Subject
from armful.adapters.policies.tracebacks import format_plugin_error, make_package_matcher
from armful.engine.protocol.errors import ArmfulError


def run_checks(
    subject: Subject, names: Sequence[str], earlier_results: Sequence[CheckResult]
) -> Iterator[CheckResult]:
    """Yield the result of each check in `names`, which follow `earlier_results`."""
    failures = {result.check: result.failure for result in earlier_results if result.failure}
    for name in names:
        result = _run_check(subject, name, failures)
        if result.failure:
            failures[name] = result.failure
        yield result


def generate_speed(subject: Subject) -> Iterator[Speed]:
    """Yield the policy's speed, unless it declines the case."""
    with suppress(CaseDeclinedError):
        yield measure_speed(subject)


def generate_state_file(subject: Subject) -> Iterator[bytes]:
    """Yield the content of a state file, or raise `ArmfulError`."""
    try:
        yield create_state_file(subject)
    except Exception as error:
        reason = format_plugin_error(error, make_package_matcher(subject.policy.__module__))
        raise ArmfulError(f"The state of {subject.name} was not saved: {reason}") from None


def _run_check(subject: Subject, name: str, failures: Mapping[str, Failure]) -> CheckResult:
    definition = CHECK_DEFINITIONS[name]
    if reason := definition.get_skip_reason(subject):
        return CheckResult(name, "skip", reason)
    if failed := [each for each in definition.prerequisites if each in failures]:
        return CheckResult(name, "skip", f"it must first pass {failed[0]}")
    description = definition.description.replace(" arm", f" {subject.environment.unit}")
    passed_case_count = 0
    for verify, generate_cases in definition.properties:
        if failure := subject.find_failure(verify, generate_cases(subject)):
            for other_name, other_failure in failures.items():
                if failure.error and failure.error == other_failure.error:
                    return CheckResult(name, "skip", f"it raises the same error as in {other_name}")
            failure = replace(failure, fix=failure.fix or definition.fix)
            return CheckResult(name, "FAIL", description, failure)
        passed_case_count += subject.passed_case_count
    if passed_case_count:
        suffix = f", within {subject.learning_steps:,} steps" if name == "learns" else ""
        return CheckResult(name, "pass", description + suffix)
    reason = f"declined every case: {subject.decline_reason}"
    if name == "valid":
        raise ArmfulError(f"Nothing was checked, because the policy {reason}")
    return CheckResult(name, "skip", f"it {reason}")
