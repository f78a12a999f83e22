"""Loading a policy from `FILE.py:Class`, with no packaging."""

import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard
from zlib import crc32

from armful.adapters.policies.source_snapshot import is_in_snapshot, read_policy_source
from armful.adapters.policies.tracebacks import describe_value, format_plugin_error
from armful.engine.core.policy import BasePolicy
from armful.engine.core.stored_names import FILE_MODULE_SEPARATOR
from armful.engine.protocol.errors import ArmfulError, format_suggestion
from armful.engine.sessions.learner import PolicyType

FileVersion = tuple[int, ...]

# Error messages are cached too, so that a broken file is not executed for every decision.
_modules_by_path: dict[str, tuple[FileVersion, ModuleType | str]] = {}


def is_policy(value: Any) -> TypeGuard[PolicyType]:
    """Return whether `value` is a subclass of `Policy` or `StagedPolicy`."""
    return isinstance(value, type) and issubclass(value, BasePolicy) and hasattr(value, "kind")


def load_policy_from_file(file: str, class_name: str) -> PolicyType:
    """Return the policy class `class_name` of the Python file at the path `file`.

    The file is executed once, and again after each change, unless this process has a source
    snapshot of it. Raises `ArmfulError` if it cannot be executed or has no such policy.
    """
    module = _load_module(os.path.abspath(os.path.expanduser(file)))
    value = vars(module).get(class_name)
    if is_policy(value):
        return value
    if value is not None:
        raise ArmfulError(
            f"{file}: {class_name} is {describe_value(value)}, and a policy is a subclass of "
            "armful.Policy or armful.StagedPolicy."
        )
    defined_names = [
        name
        for name, candidate in vars(module).items()
        if is_policy(candidate) and candidate.__module__ == module.__name__
    ]
    if not defined_names:
        raise ArmfulError(f"{file} defines no policy. Add a subclass of armful.Policy.")
    if not class_name:
        raise ArmfulError(f"Name the class too, as in {file}:{defined_names[0]}.")
    suggestion = format_suggestion(class_name, defined_names)
    raise ArmfulError(f"{file} has no class {class_name!r}. {suggestion}")


def _load_module(path: str) -> ModuleType:
    # Saved state refers to classes by this name, so it must be equal in every process. The
    # separator keeps it distinct from every importable name.
    stem = Path(path).stem.replace(".", "_")
    module_name = f"{stem}{FILE_MODULE_SEPARATOR}{crc32(os.fsencode(path)):08x}"
    version = () if is_in_snapshot(module_name) else _read_file_version(path)
    cached = _modules_by_path.get(path)
    if cached is None or cached[0] != version:
        cached = _modules_by_path[path] = version, _execute_file(module_name, Path(path))
    if isinstance(cached[1], str):
        raise ArmfulError(cached[1])
    return cached[1]


def _read_file_version(path: str) -> FileVersion:
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ArmfulError(f"{path}: {reason}. Check the policy file's path.") from None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _execute_file(module_name: str, path: Path) -> ModuleType | str:
    """Return the module, or an error message."""
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__ = str(path)
    sys.path.append(str(path.parent))  # last, so that sibling files shadow no installed module
    try:
        # Not through a .pyc, which misses an edit of the same length within one second.
        source = read_policy_source(module_name, path)
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module_name]
        reason = format_plugin_error(error, module_name.__eq__)
        if "cannot define __init__" in reason:
            reason += ". Initialize a policy in `start(self)`."
        return f"{path.name} cannot be loaded: {reason}"
    finally:
        sys.path.remove(str(path.parent))
    return module
