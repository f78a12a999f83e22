"""Resolution of the classes and functions that saved state may name.

An exported history is untrusted input. If its state could name `os.system`, a policy would call
that on the first access to a defaultdict. State may therefore name only loaded modules of a
policy's own package, and of the libraries that this package imports.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from armful.engine.core.policy import BasePolicy
from armful.engine.core.stored_names import (
    FILE_MODULE_SEPARATOR,
    find_stored_class,
    get_module_stem,
    get_stored_name,
)
from armful.engine.protocol.errors import ArmfulError

BIT_GENERATORS: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}

_BUILTIN_PREFIXES = ("armful.engine.", "armful.plugins.")
# Every policy imports these, and they can read, write or run files.
_FORBIDDEN_PACKAGES = sys.stdlib_module_names - {"__main__"} | {
    "armful",
    "msgspec",
    "numba",
    "numpy",
    "pluggy",
}
_FACTORIES: tuple[Any, ...] = (
    *(bool, int, float, str, list, tuple, set, dict, min, max, sum),
    *(Counter, OrderedDict, defaultdict, deque, SimpleNamespace),
    *(np.zeros, np.ones, np.full, np.float64, np.int64),
)
_ALLOWED_CALLABLES = {(item.__module__, item.__qualname__): item for item in _FACTORIES}


@lru_cache(maxsize=1024)
def get_qualified_name(definition: Any) -> tuple[str, str]:
    """Return the module and name that `resolve_name` maps back to the class or function."""
    if stored_name := get_stored_name(definition):
        return stored_name
    module, name = (
        getattr(definition, "__module__", None) or "",
        getattr(definition, "__qualname__", ""),
    )
    if "<locals>" in name or resolve_name(module, name) is not definition:
        raise ArmfulError(f"{name} must be defined at the top of its module, under that name")
    return module, name


def resolve_name(module: str, name: str) -> Any:
    """Return the class or function that saved state calls `name` in `module`."""
    if allowed := _ALLOWED_CALLABLES.get((module, name)) or find_stored_class(module, name):
        return allowed
    defining_module = _get_module(module)
    target: Any = defining_module
    for part in name.split("."):
        # Not getattr, which could run a property or a module's lazy import.
        target = vars(target).get(part) if isinstance(target, type | ModuleType) else None
    target = target.__func__ if isinstance(target, staticmethod | classmethod) else target
    if target is None:
        raise ArmfulError(f"{name} is not defined at the top of {get_module_stem(module)}")
    # An imported name could refer to any package.
    if not callable(target) or getattr(target, "__module__", None) != defining_module.__name__:
        raise ArmfulError(f"{name} is not a class or a function of {module}")
    return target


def list_nested_code(outer: FunctionType, name: str) -> list[CodeType]:
    """Return the code objects with the qualified `name` within `outer`, in a fixed order."""
    codes = [outer.__code__]
    for code in codes:
        codes += [item for item in code.co_consts if isinstance(item, CodeType)]
    return [code for code in codes if code.co_qualname == name]


def check_trusted(definition: Any) -> None:
    """Raise unless the package of `definition` is built in, or in some policy's `trusts`."""
    package = get_module_stem(_get_package(definition.__module__))
    if not definition.__module__.startswith(_BUILTIN_PREFIXES) and not any(
        package in policy.trusts for policy in _list_policy_classes()
    ):
        raise ArmfulError(
            f"a {definition.__name__} can be restored only by running its own code. To allow that, "
            f'add trusts = ("{package}",) to the policy\'s class'
        )


def _get_module(name: str) -> ModuleType:
    if name not in sys.modules and FILE_MODULE_SEPARATOR in name:
        # A history is replayed with a copy of the file, in another directory.
        stem = get_module_stem(name) + FILE_MODULE_SEPARATOR
        name = next((item for item in reversed(list(sys.modules)) if item.startswith(stem)), name)
    if name not in sys.modules:
        raise ArmfulError(f"{name} is not loaded. Import it at the top of the policy's module")
    return _check_module_allowed(sys.modules[name])


@lru_cache(maxsize=1024)  # exceptions are not cached, so a policy may be loaded later
def _check_module_allowed(module: ModuleType) -> ModuleType:
    name, package = module.__name__, _get_package(module.__name__)
    if name.startswith(_BUILTIN_PREFIXES):
        return module
    if package in _FORBIDDEN_PACKAGES:
        raise ArmfulError(
            f"most of {package} cannot be part of a policy's state. Keep plain values, or use a "
            "class or a function of your own"
        )
    policy_packages = {
        _get_package(policy.__module__) for policy in _list_policy_classes()
    } - _FORBIDDEN_PACKAGES
    if package not in policy_packages and package not in _iter_imported_packages(policy_packages):
        raise ArmfulError(f"no policy's package imports {package} at the top of a module")
    return module


def _iter_imported_packages(packages: set[str]) -> Iterator[str]:
    for name, module in list(sys.modules.items()):
        if _get_package(name) in packages:
            for value in list(vars(module).values()):
                if isinstance(value, ModuleType):
                    yield _get_package(value.__name__)
                elif isinstance(value, type | FunctionType):
                    yield _get_package(str(value.__module__))


def _list_policy_classes() -> list[type[BasePolicy[Any, Any, Any]]]:
    policies: list[type[BasePolicy[Any, Any, Any]]] = [BasePolicy]
    for policy in policies:
        policies += policy.__subclasses__()
    return policies


def _get_package(module: str) -> str:
    return module.partition(".")[0]
