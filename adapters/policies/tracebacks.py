"""Formatting a plugin's errors with the source location in the plugin's own code."""

import re
import traceback
from collections.abc import Callable
from typing import Any

from armful.engine.protocol.errors import ArmfulError

ModuleMatcher = Callable[[str], bool]

_STACK_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')


def format_plugin_error(error: BaseException, is_plugin_module: ModuleMatcher) -> str:
    """Format `error` with the innermost frame whose module name passes `is_plugin_module`."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    text = str(error) if isinstance(error, ArmfulError) else f"{type(error).__name__}: {error}"
    location = ""
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        if is_plugin_module(frame.f_globals.get("__name__", "")):
            location = _format_location(frame.f_code.co_filename, line_number, frame.f_code.co_name)
    return text + location


def find_dump_location(stack_dump: bytes) -> str:
    """Return " (FILE, line N, in FUNCTION)" for the innermost frame of a `faulthandler` dump.

    The main thread, which runs the plugin, is listed last. Returns "" if there is no frame.
    """
    main_thread = stack_dump.decode(errors="replace").rpartition("(most recent call first)")[2]
    frame = _STACK_FRAME.search(main_thread)
    return _format_location(frame[1], int(frame[2]), frame[3].strip()) if frame else ""


def make_package_matcher(module_name: str) -> ModuleMatcher:
    """Return a predicate for the module names in the same top-level package as `module_name`."""
    is_built_in = module_name.startswith("armful.")
    package = "armful.plugins" if is_built_in else module_name.partition(".")[0]
    return lambda name: name == package or name.startswith(f"{package}.")


def describe_value(value: Any) -> str:
    """Describe the type of `value`, for an error message about what a plugin returned."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return "None" if value is None else f"a {type(value).__name__}"


def _format_location(file: str, line_number: int, function: str) -> str:
    suffix = "" if function == "<module>" else f", in {function}"
    return f" ({file}, line {line_number}{suffix})"
