"""Stable names for classes in saved state, independent of their Python names."""

from collections.abc import Callable
from typing import TypeVar

ClassT = TypeVar("ClassT", bound=type)

FILE_MODULE_SEPARATOR = "@"
"""A policy file's module is named STEM@LOCATION, because two files may have the same stem."""

_names: dict[type, tuple[str, str]] = {}
_classes: dict[tuple[str, str], dict[str, type]] = {}


def stored_as(name: str) -> Callable[[ClassT], ClassT]:
    """Return a class decorator that fixes the name under which instances are saved.

    `name` has the form "module:Class". To rename or move a class, pass its earlier name.
    """
    module, _, class_name = name.partition(":")
    if not (module and class_name):
        raise ValueError(f'stored_as needs a name of the form "module:Class", not {name!r}')

    def register_class(cls: ClassT) -> ClassT:
        is_own_module = get_module_stem(cls.__module__) == module
        _names[cls] = (cls.__module__ if is_own_module else module, class_name)
        _classes.setdefault((module, class_name), {})[cls.__module__] = cls
        return cls

    return register_class


def get_module_stem(module: str) -> str:
    """Return the name of `module` without the location of a policy file."""
    return module.partition(FILE_MODULE_SEPARATOR)[0]


def get_stored_name(cls: type) -> tuple[str, str] | None:
    """Return the module and class name that `stored_as` gave `cls`, if any."""
    return _names.get(cls)


def find_stored_class(module: str, class_name: str) -> type | None:
    """Return the class registered under this stored name, preferring one defined in `module`."""
    if classes := _classes.get((get_module_stem(module), class_name)):
        return classes.get(module) or next(reversed(classes.values()))
    return None
