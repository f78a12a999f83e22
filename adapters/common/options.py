"""Naming an option in a message as its user wrote it: a Python argument or a command-line flag."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from armful.engine.protocol.errors import ArmfulError

_is_command_line = ContextVar("is_command_line", default=False)

_SINGULAR_NAMES = {
    "arms": "arm",
    "params": "param",
    "policies": "policy",
    "arm_switch_costs": "arm_switch_cost",
    "arm_sizes_mb": "arm_size_mb",
}
_VALIDATED_FIELD = re.compile(
    r"^(capacity|(switch|feedback)_cost|label_(delay|rate)|seeds?|horizon|loss_range|device|workers"
    r"|observe|memory_mb|default_arm)(?=: |\[| must)"
)


def format_option(name: str, value: Any = None) -> str:
    """Return the Python argument `name`, set to `value` if given, in the caller's syntax.

    A list `value` repeats the flag, and a tuple holds placeholders such as ("LOW", "HIGH").
    """
    if not _is_command_line.get():
        if isinstance(value, tuple):
            return f"{name}=({', '.join(value)})"
        return f"`{name}`" if value is None else f"{name}={value!r}"
    flag = _SINGULAR_NAMES.get(name, name).replace("_", "-")
    if value is None or isinstance(value, bool):
        return f"--no-{flag}" if value is False else f"--{flag}"
    if isinstance(value, tuple):
        return f"--{flag} {' '.join(value)}"
    values = value if isinstance(value, list) else [value]
    return " ".join(f"--{flag} {shlex.quote(str(item))}" for item in values)


def format_staged_usage() -> str:
    """Return how to replay a staged trace, in the caller's syntax."""
    is_command_line = _is_command_line.get()
    return (
        "`armful replay --config FILE`" if is_command_line else "armful.replay_staged(trace, app)"
    )


@contextmanager
def name_cli_options() -> Iterator[None]:
    """Make the messages raised within name command-line flags, not Python arguments."""
    token = _is_command_line.set(True)
    try:
        yield
    except ArmfulError as error:
        # Struct validation names the field, which has the Python argument's name.
        message, count = _VALIDATED_FIELD.subn(lambda field: format_option(field[0]), str(error))
        if count:
            raise ArmfulError(message) from None
        raise
    finally:
        _is_command_line.reset(token)
