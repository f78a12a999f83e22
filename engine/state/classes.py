"""The stored form of a class's instances, which the writer and the reader share."""

from enum import Enum
from functools import lru_cache
from struct import calcsize
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, Literal

from msgspec import Struct

from armful.engine.core.policy import BasePolicy
from armful.engine.protocol.errors import ArmfulError
from armful.engine.state.names import check_trusted

Form = Literal["struct", "enum", "namedtuple", "object", "reduced"]


@lru_cache(maxsize=1024)
def get_form(cls: Any) -> Form:
    """Return the form in which instances of `cls` are saved, or raise `ArmfulError`."""
    if issubclass(cls, BasePolicy):
        raise ArmfulError(
            "it holds a policy, one of its methods or a lambda that uses `self`. Pass the "
            "required values instead"
        )
    if issubclass(cls, Struct):
        if hasattr(cls, "__post_init__"):  # msgspec cannot construct one without calling it
            check_trusted(cls)
        return "struct"
    if issubclass(cls, Enum):
        return "enum"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    if cls is SimpleNamespace or (_has_only_attributes(cls) and not hasattr(cls, "__del__")):
        return "object"
    if issubclass(cls, dict | list | set | tuple):
        raise ArmfulError(f"a {cls.__name__} extends a container. Make that an attribute of it")
    check_trusted(cls)
    return "reduced"


@lru_cache(maxsize=1024)
def get_slots(cls: type) -> dict[str, MemberDescriptorType]:
    """Return the slot descriptors of `cls` and its bases, by name."""
    return {
        name: slot
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType)
    }


def _has_only_attributes(cls: type) -> bool:
    """Return False for a compiled class, whose instances have state outside their attributes."""
    pointer_count = len(get_slots(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return cls.__basicsize__ == object.__basicsize__ + pointer_count * calcsize("P")
