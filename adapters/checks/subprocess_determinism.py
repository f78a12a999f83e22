"""Repeating a case in a new interpreter, whose hash seed orders sets of strings differently."""

import os
import subprocess
import sys
from functools import reduce
from importlib import import_module
from typing import Any

import msgspec

from armful.adapters.checks.case import Case
from armful.adapters.checks.properties import compare_decisions
from armful.adapters.checks.subject import PropertyViolationError, Subject
from armful.adapters.policies.policy_file import load_policy_from_file
from armful.engine.core.stored_names import FILE_MODULE_SEPARATOR

_TIMEOUT_SECONDS = 120


class _Request(msgspec.Struct):
    import_path: list[str]
    module: str
    file: str
    qualified_name: str
    params: dict[str, Any]


def make_subprocess_case(subject: Subject) -> Case:
    """Return the case, which each process builds for itself."""
    return Case(subject.list_typical_apps()[-1], can_shrink=False)


def verify_subprocess_determinism(subject: Subject, case: Case) -> None:
    """A new process makes the same decisions. A class that it could not import is skipped."""
    policy = subject.policy
    file = getattr(sys.modules.get(policy.__module__), "__file__", None)
    if not file or policy.__module__ == "__main__" or "<locals>" in policy.__qualname__:
        return
    expected = _list_decisions(subject)
    path = list(map(str, sys.path))
    request = _Request(path, policy.__module__, file, policy.__qualname__, dict(subject.params))
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    subject.progress.extend_deadline(_TIMEOUT_SECONDS)
    process = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=msgspec.json.encode(request),
        capture_output=True,
        env={**os.environ, "PYTHONHASHSEED": hash_seed},
        timeout=_TIMEOUT_SECONDS,
    )
    if process.returncode:
        reason = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise PropertyViolationError(
            f"it does not run in a new process: {reason}",
            "Make the policy's module work when it is the first to be imported.",
        )
    last_line = process.stdout.rstrip().rpartition(b"\n")[2]  # the policy may print too
    compare_decisions(expected, msgspec.json.decode(last_line), "here", "in a new process")


def _list_decisions(subject: Subject) -> list[str]:
    return [str(decision) for decision in subject.create_run(make_subprocess_case(subject))]


def _run_request(request: _Request) -> list[str]:
    sys.path[:] = request.import_path
    policy: Any
    if FILE_MODULE_SEPARATOR in request.module:
        policy = load_policy_from_file(request.file, request.qualified_name)
    else:
        try:
            module = import_module(request.module)
        except ModuleNotFoundError as error:
            if not request.module.startswith(str(error.name)):
                raise
            return []  # pytest can load a test module under a name that cannot be imported
        policy = reduce(getattr, request.qualified_name.split("."), module)
    return _list_decisions(Subject(policy, request.params))


if __name__ == "__main__":
    decisions = _run_request(msgspec.json.decode(sys.stdin.buffer.read(), type=_Request))
    print("\n" + msgspec.json.encode(decisions).decode())
